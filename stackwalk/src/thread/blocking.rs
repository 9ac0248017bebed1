//! Blocked regions: stretches in which walks go on without a carrier.

use super::attach::ForeignFiber;
use crate::addr::StackAddr;
use crate::arch;
use crate::error::corrupt;
use crate::registry::{Activity, CarrierRecord, current_record};
use crate::sync::Ordering::Relaxed;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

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
        let record = current_record().filter(|it| it.is_running_here());
        // Relaxed: see `wake_before_unwinding`.
        let catches =
            record.is_some_and(|it| it.registry.shared.wakes_before_unwinding.load(Relaxed));
        let blocked = record.map(|it| Blocked::new(it, sp));
        if !catches {
            return in_younger_frame(wait);
        }
        let outcome =
            in_younger_frame(|| catch_unwind(AssertUnwindSafe(|| in_younger_frame(wait))));
        drop(blocked);
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    })
}

pub(super) enum Blocked {
    At(StackAddr),
    Parked(*const ForeignFiber),
}

impl Blocked {
    #[inline]
    pub(super) fn new(record: &CarrierRecord, sp: StackAddr) -> Self {
        if let Some(fiber) = record.foreign_top().filter(|_| !record.registry.is_left_behind()) {
            let fiber = fiber.cast::<ForeignFiber>();
            // SAFETY: it lies in the frame of the `attach` that we are inside of.
            unsafe { &*fiber }.park(sp);
            return Self::Parked(fiber);
        }
        record.enter_blocked_region(sp);
        Self::At(sp)
    }
}

impl Drop for Blocked {
    #[inline]
    fn drop(&mut self) {
        // Looked up afresh, since the stack may have moved to another carrier in an upcall.
        match (&*self, current_record()) {
            // SAFETY: as in `new`.
            (&Self::Parked(fiber), _) => unsafe { &*fiber }.unpark(),
            (&Self::At(sp), Some(record)) if record.top().sp() == sp => {
                record.wake(Activity::Running)
            }
            _ => corrupt(format_args!(
                "a registered stack switched away inside `blocking`, or a fiber lies within another stack"
            )),
        }
    }
}
