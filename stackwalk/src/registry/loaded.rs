//! The code addresses that a carrier's host code has loaded since its last safepoint (rule 2).
//!
//! It may keep them anywhere until its next one, even on the heap. An interrupt is no safepoint, so whoever interrupts
//! the carrier reads them here.

use super::record::{Activity, CarrierRecord};
use crate::addr::CodeAddr;
use crate::sys::keeping_errno;
use std::cell::{Cell, UnsafeCell};

const RECENT: usize = 32;

/// Only the carrier's thread changes it, and not while it counts as running.
#[derive(Default)]
pub(crate) struct Loaded {
    all: UnsafeCell<Vec<usize>>,
    /// Some of those, by their hash, so that loading one again costs a comparison.
    recent: [Cell<usize>; RECENT],
}

impl CarrierRecord {
    /// For C's inline `exuvia_cell_load`, which has the same hash.
    pub(crate) const RECENTLY_LOADED_OFFSET: usize = std::mem::offset_of!(Self, loaded.recent);

    /// The caller is this carrier's thread. Until it returns, the address is in a register or on the stack.
    #[inline]
    pub(crate) fn note_loaded(&self, CodeAddr(code): CodeAddr) {
        let recent = &self.loaded.recent[(code >> 5 ^ code >> 10) % RECENT];
        if recent.get() != code && self.activity() == Activity::Running {
            self.add_loaded(code, recent);
        }
    }

    #[cold]
    fn add_loaded(&self, code: usize, recent: &Cell<usize>) {
        // An interrupt is declined meanwhile (rule 10).
        self.set_activity(Activity::Waiting);
        // SAFETY: nobody else reads it unless this thread is running.
        let all = unsafe { &mut *self.loaded.all.get() };
        if all.len() == all.capacity() {
            all.sort_unstable();
            all.dedup();
            keeping_errno(|| all.reserve(all.len() + 1));
        }
        all.push(code);
        recent.set(code);
        self.set_activity(Activity::Running);
    }

    /// The caller is this carrier's thread, at a safepoint.
    #[inline]
    pub(super) fn forget_loaded(&self) {
        // SAFETY: as in `add_loaded`.
        let all = unsafe { &mut *self.loaded.all.get() };
        if !all.is_empty() {
            all.clear();
            self.loaded.recent.iter().for_each(|it| it.set(0));
        }
    }

    /// # Safety
    /// This carrier's thread is suspended, and counts as running, for as long as the result is used.
    pub(crate) unsafe fn loaded(&self) -> &[usize] {
        // SAFETY: it is not in the middle of a change.
        unsafe { &*self.loaded.all.get() }
    }
}
