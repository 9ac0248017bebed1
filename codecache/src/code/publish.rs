//! Making written code callable (rule 14).

use super::entry::Entry;
use super::region::Region;
use crate::body::BodyId;
use crate::deferred_panic::DeferredPanic;
use crate::error::Error;
use crate::reclaim::Core;
use crate::table::EntryState;
use smallvec::SmallVec;
use stackwalk::sync::forks;
use std::sync::Arc;
use std::{fmt, mem};

/// Bodies to publish together, for the price of one system call. Dropping it gives their room back.
#[must_use = "a batch does nothing until it is published"]
pub struct Batch<'a> {
    core: &'a Arc<Core>,
    bodies: SmallVec<[(&'a Arc<EntryState>, Region); 1]>,
}

impl<'a> Batch<'a> {
    pub(crate) fn new(core: &'a Arc<Core>) -> Self {
        Self { core, bodies: SmallVec::new() }
    }

    /// Adds `region` as the next body of `entry`.
    ///
    /// # Safety
    /// The code keeps [the contract](crate#the-contract).
    ///
    /// # Panics
    /// If `entry` or `region` is of another cache.
    pub unsafe fn add<F>(&mut self, entry: &'a Entry<F>, region: Region) -> BodyId {
        let entry = entry.state_in(self.core);
        assert!(Arc::ptr_eq(self.core, &region.core), "the region is of another cache");
        let body = region.body;
        self.bodies.push((entry, region));
        body
    }

    /// Publishes every body, or on an error none. All can run before any entry leads to one; the
    /// entries then change one by one, in the order added, and last the call sites that follow them.
    pub fn publish(mut self) -> Result<(), Error> {
        let core = self.core;
        core.store.memory.ensure_not_forked()?;
        let panic = match core.store.config.inheritable {
            true => core.store.publishing.with_caller(|| self.make_known()),
            false => self.make_known(),
        }?;
        core.retiring(|ledger| {
            for (entry, region) in &mut self.bodies {
                let Region { body, attachments, site_data, symbol, .. } = region;
                ledger.install(
                    body.slot,
                    entry,
                    mem::take(attachments),
                    site_data.take(),
                    symbol.as_deref(),
                );
            }
            self.with_call_sites().for_each(|region| ledger.catch_up_sites(region.body.slot));
        });
        panic.resume();
        Ok(())
    }

    fn with_call_sites(&self) -> impl Iterator<Item = &Region> {
        self.bodies.iter().map(|(_, region)| region).filter(|region| !region.declared.is_empty())
    }

    fn make_known(&mut self) -> Result<DeferredPanic, Error> {
        let store = &self.core.store;
        for (_, Region { extent, staged, forks_before, .. }) in &self.bodies {
            // It may have been written after the child's copy was made.
            if *forks_before != forks() {
                return Err(Error::Forked);
            }
            if let Some(code) = staged {
                // SAFETY: it is as long as the region, to which nothing leads yet.
                unsafe { store.memory.write(extent.offset, code) }?;
            }
        }
        if self.with_call_sites().next().is_some() {
            let next = self
                .bodies
                .iter()
                .map(|(entry, region)| (Arc::as_ptr(entry).addr(), region.address()));
            let (next, mut ledger) = (next.collect(), store.ledger.lock());
            self.with_call_sites()
                .try_for_each(|it| ledger.write_sites(it.body.slot, &next, &store.memory))?;
        }
        self.bodies.iter_mut().try_for_each(|(_, region)| region.resolve_unwind_info())?;
        let panic = store.make_known(self.bodies.iter().map(|(_, region)| region.written()))?;
        self.bodies.iter_mut().for_each(|(_, region)| region.published = true);
        Ok(panic)
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.bodies.iter().map(|(_, region)| region)).finish()
    }
}
