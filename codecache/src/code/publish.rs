//! Making written code callable (rule 14).

use super::entry::Entry;
use super::region::Region;
use crate::body::BodyId;
use crate::deferred_panic::DeferredPanic;
use crate::error::Error;
use crate::ledger::EntryState;
use crate::reclaim::Core;
use smallvec::SmallVec;
use stackwalk::internal::undisturbed;
use stackwalk::sync::forks;
use std::sync::Arc;
use std::{fmt, mem};

/// Bodies to publish together, for the price of at most one system call. Dropping it gives their room back.
#[must_use = "a batch does nothing until it is published"]
pub struct Batch<'a> {
    core: &'a Arc<Core>,
    bodies: SmallVec<[Addition<'a>; 1]>,
}

/// A body with no entry is current until it is retired by its id.
type Addition<'a> = (Option<&'a Arc<EntryState>>, Region);

impl<'a> Batch<'a> {
    pub(crate) fn new(core: &'a Arc<Core>) -> Self {
        Self { core, bodies: SmallVec::new() }
    }

    pub(crate) fn of_one_without_entry(core: &'a Arc<Core>, region: Region) -> Self {
        Self { core, bodies: SmallVec::from_buf([(None, region)]) }
    }

    /// Adds `region` as the next body of `entry`.
    ///
    /// # Safety
    /// The code keeps [the contract](crate::choosing#the-contract).
    ///
    /// # Panics
    /// If `entry` or `region` is of another cache.
    pub unsafe fn add<F>(&mut self, entry: &'a Entry<F>, region: Region) -> BodyId {
        let entry = entry.state_in(self.core);
        assert!(Arc::ptr_eq(self.core, &region.core), "the region is of another cache");
        let body = region.body;
        self.bodies.push((Some(entry), region));
        body
    }

    /// Publishes every body, or on an error none. All can run before any entry leads to one; the
    /// entries then change one by one, in the order added, and last the call sites that follow them.
    pub fn publish(mut self) -> Result<(), Error> {
        let panic = undisturbed(|| self.make_runnable())?;
        self.core.retiring(|ledger| {
            for (entry, region) in &mut self.bodies {
                entry
                    .zip(region.symbol.as_ref())
                    .inspect(|(entry, symbol)| entry.set_name(&symbol.name));
                region.attachments.extend(region.sites.take().map(|it| Box::new(it) as _));
                region.attachments.append(&mut region.last_attachments);
                ledger.install(region.body.slot, *entry, mem::take(&mut region.attachments));
            }
        });
        panic.resume();
        Ok(())
    }

    fn make_runnable(&mut self) -> Result<DeferredPanic, Error> {
        let store = &self.core.store;
        for (_, region) in &mut self.bodies {
            // It may have been written after the child's copy was made.
            if region.forks_before != forks() {
                return Err(Error::Forked);
            }
            if region.is_staged {
                // SAFETY: the bytes are the region's, to which nothing leads yet.
                unsafe {
                    store.memory.write(region.extent.offset, store.memory.staged(region.bytes()))
                }?;
            }
            region.resolve_unwind_info()?;
        }
        let written =
            self.bodies.iter().map(|(entry, region)| region.written(entry.map(|it| &**it)));
        let panic = store.make_runnable(&SmallVec::<[_; 1]>::from_iter(written))?;
        self.bodies.iter_mut().for_each(|(_, region)| region.published = true);
        Ok(panic)
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.bodies.iter().map(|(_, region)| region)).finish()
    }
}
