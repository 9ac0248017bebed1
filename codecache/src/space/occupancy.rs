//! The allocator and the pages together, under a lock of their own.

use super::pages::Pages;
use super::{Allocator, Extent, Index, Layout};
use crate::stats::Stats;
use crate::sys::{self, CodeMemory};
use stackwalk::sync::{Mutex, MutexGuard};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub(crate) struct Space {
    pub(crate) layout: Layout,
    /// It is held while pages go back to the system, so it is never taken under the ledger's lock.
    occupancy: Mutex<Occupancy>,
    /// Relaxed: it is written under that lock, and is only a hint outside it.
    used_bytes: AtomicUsize,
}

pub(crate) struct Occupancy {
    /// Of the layout's `code`. Pads have another.
    pub(crate) allocator: Allocator,
    pub(crate) pages: Pages,
    peak_bytes: usize,
}

impl Space {
    pub(crate) fn new(layout: Layout) -> Self {
        let (allocator, pages) = (Allocator::new(layout.code), Pages::new(sys::page_size()));
        let occupancy = Mutex::new(Occupancy { allocator, pages, peak_bytes: 0 });
        Self { layout, occupancy, used_bytes: 0.into() }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Occupancy> {
        self.occupancy.lock()
    }

    pub(crate) fn used_bytes(&self) -> usize {
        self.used_bytes.load(Relaxed)
    }

    pub(crate) fn free_bytes(&self) -> usize {
        self.layout.code.size - self.used_bytes()
    }

    pub(crate) fn fill_in(&self, stats: &mut Stats) {
        let occupancy = self.lock();
        (stats.used_bytes, stats.peak_bytes) = (self.used_bytes(), occupancy.peak_bytes);
        stats.resident_bytes = occupancy.pages.resident_bytes();
    }

    pub(crate) fn allocate(&self, size: usize, align: usize) -> Option<Extent> {
        let mut occupancy = self.lock();
        let (extent, used) = (occupancy.allocator.allocate(size, align)?, self.used_bytes() + size);
        occupancy.pages.occupy(extent);
        occupancy.peak_bytes = occupancy.peak_bytes.max(used);
        self.used_bytes.store(used, Relaxed);
        Some(extent)
    }

    /// Gives back all but the first `size` bytes of `whole`.
    pub(crate) fn shrink(&self, whole: Extent, size: usize) -> Extent {
        let (mut occupancy, kept) = (self.lock(), Extent { size, ..whole });
        occupancy.pages.occupy(kept);
        occupancy.pages.vacate(whole);
        occupancy.allocator.free(Extent { offset: kept.range().end, size: whole.size - size });
        self.used_bytes.store(self.used_bytes() - (whole.size - size), Relaxed);
        kept
    }

    /// Lets `extents` be used again, and gives pages back to the system if many are empty, and they come to
    /// more than `wanted_soon` bytes.
    ///
    /// # Safety
    /// The caller owns them, and nothing reaches their bytes.
    pub(crate) unsafe fn free(
        &self,
        extents: impl Iterator<Item = Extent>,
        memory: &CodeMemory,
        index: &Index,
        wanted_soon: usize,
    ) {
        let Occupancy { allocator, pages, .. } = &mut *self.lock();
        for extent in extents {
            pages.vacate(extent);
            if self.layout.code.range().contains(&extent.offset) {
                allocator.free(extent);
                self.used_bytes.store(self.used_bytes() - extent.size, Relaxed);
            }
        }
        // SAFETY: no extent touches them, and none can be allocated while we hold the lock.
        let released =
            pages.trim(wanted_soon, |pages| unsafe { memory.release(pages.range()) }.is_ok());
        if !released.is_empty() {
            memory.dump_only(pages.resident());
        }
        for run in released {
            // SAFETY: as above.
            unsafe { index.discard_granules(pages.absent_around(run, Index::PAGES_PER_PAGE)) };
        }
    }
}
