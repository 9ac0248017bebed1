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

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::{CarrierId, Registry};

    fn record_that_is(activity: Activity) -> std::sync::Arc<CarrierRecord> {
        let record = CarrierRecord::new(CarrierId(0), &Registry::new());
        record.set_activity(activity);
        record
    }

    fn listed(record: &CarrierRecord) -> Vec<usize> {
        // SAFETY: nothing changes it meanwhile.
        unsafe { record.loaded() }.to_vec()
    }

    #[test]
    fn address_is_listed_once_and_only_by_a_running_carrier() {
        for (activity, expected) in [(Activity::Running, &[64][..]), (Activity::Waiting, &[])] {
            let record = record_that_is(activity);
            (0..3).for_each(|_| record.note_loaded(CodeAddr(64)));
            assert_eq!((&listed(&record)[..], record.activity()), (expected, activity));
        }
    }

    #[test]
    fn address_is_remembered_where_the_c_header_looks_for_it() {
        let record = record_that_is(Activity::Running);
        let code = 0b00110_00011_00000;
        record.note_loaded(CodeAddr(code));
        assert_eq!(record.loaded.recent[0b00101].get(), code);
    }

    #[test]
    fn addresses_that_keep_displacing_each_other_leave_the_list_short() {
        let record = record_that_is(Activity::Running);
        [1, 2, 1].into_iter().for_each(|code| record.note_loaded(CodeAddr(code)));
        assert_eq!(listed(&record), [1, 2, 1], "it is sorted only as it would grow");
        [1, 2].into_iter().cycle().take(1000).for_each(|code| record.note_loaded(CodeAddr(code)));
        assert!(listed(&record).len() <= 8);
    }
}
