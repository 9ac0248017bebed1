//! Blocked regions: stretches in which walks go on without a carrier.

use super::record::{CarrierRecord, current_record};
use crate::arch;

/// Calls `f` so that its locals lie below the caller's stack pointer.
#[inline(never)]
pub(crate) fn in_younger_frame<R>(f: impl FnOnce() -> R) -> R {
    f()
}

/// Runs `wait` with this thread counted as blocked, if it is a carrier: walks then go on without it.
///
/// `wait` cannot call JIT code or switch stacks; trying to panics. Leaving may have to wait for a
/// stopped world, so do not return a guard of a lock that a walk's visitor takes.
// Never inlined, so that a conservative walk of this stack starts here (rule 13) and finds the
// caller's registers in this frame.
#[inline(never)]
pub fn blocking<R>(wait: impl FnOnce() -> R) -> R {
    struct Leave<'a>(&'a CarrierRecord);
    impl Drop for Leave<'_> {
        fn drop(&mut self) {
            self.0.leave_blocked_region();
        }
    }

    arch::with_registers_on_stack(|sp| {
        let _leave = current_record().filter(|record| record.is_running_here()).map(|record| {
            record.enter_blocked_region(sp);
            Leave(record)
        });
        in_younger_frame(wait)
    })
}
