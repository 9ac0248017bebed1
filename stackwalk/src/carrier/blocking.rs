//! Blocked regions: stretches in which walks go on without a carrier.

use super::attach::ForeignFiber;
use super::record::{Activity, CarrierRecord, current_record};
use crate::addr::StackAddr;
use crate::arch;
use crate::error::corrupt;

/// Calls `f` so that its locals lie below the caller's stack pointer.
#[inline(never)]
pub(crate) fn in_younger_frame<R>(f: impl FnOnce() -> R) -> R {
    f()
}

/// Runs `wait` with this thread counted as blocked, if it is a carrier: walks then go on without it.
///
/// To run JIT code or mount a stack, `wait` must [attach](crate::Registry::attach) again; trying without
/// panics. It cannot suspend a registered coroutine, but a fiber that was never registered may switch away
/// inside it. Leaving may have to wait for a stopped world, so do not return a guard of a lock that a
/// walk's visitor takes.
// Never inlined, so that a conservative walk of this stack starts here (rule 13) and finds the
// caller's registers in this frame.
#[inline(never)]
pub fn blocking<R>(wait: impl FnOnce() -> R) -> R {
    arch::with_registers_on_stack(|sp| {
        let _blocked =
            current_record().filter(|it| it.is_running_here()).map(|it| Blocked::new(it, sp));
        in_younger_frame(wait)
    })
}

/// The foreign fiber that was parked, if that is what the carrier was on.
struct Blocked(Option<*const ForeignFiber>);

impl Blocked {
    #[inline]
    fn new(record: &CarrierRecord, sp: StackAddr) -> Self {
        let fiber = record.foreign_top();
        match fiber {
            // SAFETY: it lies in the frame of the `attach` that we are inside of.
            Some(fiber) => unsafe { &*fiber }.park(sp),
            None => record.enter_blocked_region(sp),
        }
        Self(fiber)
    }
}

impl Drop for Blocked {
    #[inline]
    fn drop(&mut self) {
        match (self.0, current_record()) {
            // SAFETY: as in `new`.
            (Some(fiber), _) => unsafe { &*fiber }.unpark(),
            // Looked up afresh, since the stack may have moved to another carrier in an upcall.
            (None, Some(record)) if record.top().bounds.get().contains(arch::stack_pointer()) => {
                record.wake(Activity::Running)
            }
            _ => corrupt(format_args!("a registered stack switched away inside `blocking`")),
        }
    }
}
