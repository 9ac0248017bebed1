//! The memory of one stack.
//!
//! ```text
//! low addresses                                          high addresses
//! | guard | given back after deep use       | probe | kept while pooled |
//!         ^ limit                                                       ^ base
//! ```

use std::ops::Range;

use stackwalk::{StackAddr, StackBounds};

use crate::error::Result;
use crate::sys::{GRANULE, GuardedStack};

/// Stacks are page-aligned, so the busiest bytes of homes would all compete for the same few cache
/// sets. Each home's base is lowered by a multiple of this.
const STAGGER: usize = 320;
const STAGGERS: usize = 11;

/// A guarded stack. Pages are only backed once they are touched.
pub(crate) struct StackMemory(GuardedStack);

impl StackMemory {
    /// Maps a stack of at least `size` bytes.
    pub(crate) fn map(size: usize) -> Result<Self> {
        GuardedStack::map(size.next_multiple_of(GRANULE)).map(Self)
    }

    /// The same, for frames that are copied in. They then need not have grown to where they lie.
    pub(crate) fn map_for_copies(size: usize) -> Result<Self> {
        let mut memory = Self::map(size)?;
        memory.0.commit_all().map(|()| memory)
    }

    /// The addresses that frames may use.
    #[inline]
    pub(crate) fn bounds(&self) -> StackBounds {
        let Range { start, end } = self.0.extent();
        StackBounds { low: StackAddr(start), high: StackAddr(end) }
    }

    /// The same for the home with this index.
    #[inline]
    pub(crate) fn staggered_bounds(&self, index: usize) -> StackBounds {
        let mut bounds = self.bounds();
        bounds.high.0 -= index % STAGGERS * STAGGER;
        bounds
    }

    /// Gives back the pages that a deep call chain touched. A stack that stayed shallow costs no
    /// system call. A chain that stepped over the probe without writing to it goes unnoticed, which
    /// wastes memory and nothing else.
    ///
    /// # Safety
    /// The stack holds no frames, and nobody else is using it.
    pub(crate) unsafe fn trim(&self) {
        // SAFETY: it has no frames.
        unsafe { self.trim_below(self.bounds().high) }
    }

    /// The same for the pages well below the address `sp`.
    ///
    /// # Safety
    /// No frame is younger than `sp`, and nothing is running on the stack. If it has frames, it is a home or
    /// [seems deep](Self::seems_deep).
    pub(crate) unsafe fn trim_below(&self, sp: StackAddr) {
        let Range { start: limit, end: base } = self.0.extent();
        let kept = base - (base - sp.0).next_multiple_of(GRANULE).max(GRANULE);
        // SAFETY: no frame has an address below `kept`, and at least a granule lies there.
        unsafe {
            if kept > limit && self.0.has_grown_past(kept) {
                self.0.release_below(kept);
            }
        }
    }

    /// Whether it may be worth trimming, by a look that is quick enough for every switch.
    ///
    /// # Safety
    /// No frame is younger than `sp`, and nothing is running on the stack.
    #[inline]
    pub(crate) unsafe fn seems_deep(&self, sp: StackAddr) -> bool {
        let Range { start: limit, end: base } = self.0.extent();
        // SAFETY: a granule lies below that address.
        base - GRANULE > limit && unsafe { self.0.seems_grown_past(base - GRANULE, sp.0) }
    }

    /// Keeps the frames from `sp` on mapped for good, and gives back the other pages.
    ///
    /// # Safety
    /// No frame is younger than `sp`, and nothing will run on the stack again.
    pub(crate) unsafe fn leak(self, sp: StackAddr) {
        // SAFETY: those pages are dead.
        unsafe { self.0.release_for_good(sp.0) };
        std::mem::forget(self);
    }

    /// Gives back every page.
    ///
    /// # Safety
    /// As for [`trim`](Self::trim).
    pub(crate) unsafe fn release(&self) {
        // SAFETY: no frame is on it.
        unsafe { self.0.release_below(self.0.extent().end) };
    }
}
