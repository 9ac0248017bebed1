//! Making written code callable (rule 14).

use super::entry::{Entry, EntryState};
use super::region::Region;
use crate::cache::{CodeCache, Shared};
use crate::error::Error;
use crate::held_panic::HeldPanic;
use crate::table::{BodyId, Location};
use std::fmt;
use std::sync::Arc;

/// Bodies to publish together, for the price of one system call. Dropping it gives their room back.
#[must_use = "a batch does nothing until it is published"]
pub struct Batch<'a> {
    cache: &'a CodeCache,
    bodies: Vec<(&'a Arc<EntryState>, Region)>,
}

impl CodeCache {
    /// Makes `region` the current body of `entry`, and retires the one before.
    ///
    /// # Safety
    /// The code keeps [the contract](crate#the-contract).
    ///
    /// # Panics
    /// If `entry` or `region` is of another cache.
    pub unsafe fn publish<F>(&self, entry: &Entry<F>, region: Region) -> Result<BodyId, Error> {
        self.check_owns(entry, &region);
        let body = region.body;
        self.shared.publish(&mut [(&entry.owner.state, region)]).map(|()| body)
    }

    /// An empty batch.
    pub fn batch(&self) -> Batch<'_> {
        Batch { cache: self, bodies: Vec::new() }
    }

    fn check_owns<F>(&self, entry: &Entry<F>, region: &Region) {
        assert!(self.is(&entry.owner.cache), "the entry is of another cache");
        assert!(self.is(&region.cache), "the region is of another cache");
    }
}

impl<'a> Batch<'a> {
    /// Adds `region` as the next body of `entry`.
    ///
    /// # Safety
    /// The code keeps [the contract](crate#the-contract).
    ///
    /// # Panics
    /// If `entry` or `region` is of another cache.
    pub unsafe fn add<F>(&mut self, entry: &'a Entry<F>, region: Region) -> BodyId {
        self.cache.check_owns(entry, &region);
        let body = region.body;
        self.bodies.push((&entry.owner.state, region));
        body
    }

    /// Publishes every body, or on an error none. All can run before any entry leads to one; the
    /// entries then change one by one, in the order added.
    pub fn publish(mut self) -> Result<(), Error> {
        self.cache.shared.publish(&mut self.bodies)
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.bodies.iter().map(|(_, region)| region)).finish()
    }
}

impl Shared {
    fn publish(&self, bodies: &mut [(&Arc<EntryState>, Region)]) -> Result<(), Error> {
        for (_, Region { extent, len, .. }) in &*bodies {
            // SAFETY: the padding is part of the region's extent, to which nothing leads yet.
            unsafe { self.memory.fill_with_traps(extent.offset + len..extent.range().end) }?;
            self.memory.flush(*extent);
        }
        self.memory.serialise_cores()?;

        // Nothing fails from here on: once a body is in the index, only a cycle may free it.
        for (entry, region) in &mut *bodies {
            region.symbol.iter().for_each(|symbol| entry.set_name(&symbol.name));
            let Region { body, len, tag, .. } = *region;
            let location = Location { body, start: region.address(), len, tag };
            self.index.insert(location, region.symbol.take().map(Arc::new));
            region.published = true;
        }
        let mut panic = HeldPanic::default();
        if !self.config.observers.is_empty() {
            let ids: Vec<_> = bodies.iter().map(|(_, region)| region.body).collect();
            // SAFETY: they are written, and cannot be retired before they are installed below.
            for body in unsafe { self.observed(&ids) } {
                panic.tell(&self.config.observers, |observer| observer.installed(&body));
            }
        }
        self.retiring(|ledger| {
            for (entry, region) in bodies {
                ledger[region.body.slot].attachments = std::mem::take(&mut region.attachments);
                ledger.install(region.body.slot, entry, region.address());
            }
        });
        panic.resume();
        Ok(())
    }
}
