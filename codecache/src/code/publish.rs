//! Making written code callable (rule 14).

use super::entry::Entry;
use super::region::Region;
use crate::body::{BodyId, Location};
use crate::deferred_panic::DeferredPanic;
use crate::error::Error;
use crate::reclaim::Core;
use crate::table::EntryState;
use smallvec::SmallVec;
use stackwalk::sync::forks;
use std::fmt;
use std::sync::Arc;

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
    /// entries then change one by one, in the order added.
    pub fn publish(mut self) -> Result<(), Error> {
        let core = self.core;
        core.store.memory.ensure_not_forked()?;
        let panic = match core.store.config.inheritable {
            true => core.store.publishing.with_caller(|| self.make_known()),
            false => self.make_known(),
        }?;
        core.retiring(|ledger| {
            for (entry, region) in &mut self.bodies {
                let attachments = std::mem::take(&mut region.attachments);
                ledger.install(region.body.slot, entry, attachments, region.symbol.as_deref());
            }
        });
        panic.resume();
        Ok(())
    }

    /// To the cores, the index and the observers.
    fn make_known(&mut self) -> Result<DeferredPanic, Error> {
        let (store, bodies) = (&self.core.store, &mut self.bodies[..]);
        for (_, Region { extent, len, staged, forks_before, .. }) in &*bodies {
            // It may have been written after the child's copy was made.
            if *forks_before != forks() {
                return Err(Error::Forked);
            }
            if let Some(code) = staged {
                // SAFETY: it is as long as the region, to which nothing leads yet.
                unsafe { store.memory.write(extent.offset, code) }?;
            }
            // SAFETY: the padding is part of the region's extent, to which nothing leads yet.
            unsafe { store.memory.fill_with_traps(extent.offset + len..extent.range().end) }?;
            store.memory.flush(extent.range());
        }
        store.memory.make_runnable(bodies.iter().map(|(_, region)| region.extent.range()))?;

        // Nothing fails from here on: once a body is in the index, only a cycle may free it.
        for (_, region) in &mut *bodies {
            let Region { body, len, tag, .. } = *region;
            let location = Location { body, start: region.address(), len, tag };
            store.index.insert(location, region.symbol.clone());
            region.published = true;
        }
        let mut panic = DeferredPanic::default();
        if !store.config.observers.is_empty() {
            let ids: Vec<_> = bodies.iter().map(|(_, region)| region.body).collect();
            // SAFETY: they are written, and cannot be retired before they are installed below.
            for body in unsafe { store.observed(&ids) } {
                panic.tell(&store.config.observers, |observer| observer.installed(&body));
            }
        }
        Ok(panic)
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.bodies.iter().map(|(_, region)| region)).finish()
    }
}
