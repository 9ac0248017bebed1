//! Blocked regions: stretches in which walks go on without a carrier.

use super::foreign::ForeignFiber;
use crate::addr::StackAddr;
use crate::arch;
use crate::error::corrupt;
use crate::registry::{Activity, BlockedAt, CarrierRecord, current_record};
use crate::sys::{keeping_errno, undisturbed};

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
/// walk's visitor takes. It keeps the `errno` that `wait` has left.
// Never inlined, so that a conservative walk of this stack starts here (rule 13) and finds the
// caller's registers in this frame.
#[inline(never)]
pub fn blocking<R>(wait: impl FnOnce() -> R) -> R {
    arch::with_registers_on_stack(|sp| {
        let record = current_record().filter(|it| it.is_running_at(sp));
        let _blocked = record.inspect(|it| it.top().leave_at(sp)).map(Blocked::new);
        in_younger_frame(wait)
    })
}

/// [`blocking`], for a call of ours that may wait.
pub(crate) fn blocking_undisturbed<R>(wait: impl FnOnce() -> R) -> R {
    blocking(|| undisturbed(wait))
}

pub(super) enum Blocked {
    At(StackAddr),
    Parked(*const ForeignFiber),
}

impl Blocked {
    /// The caller runs as `record`, and has said where its top is left.
    #[inline]
    pub(super) fn new(record: &CarrierRecord) -> Self {
        match ForeignFiber::on_top_of(record).filter(|_| !record.registry.is_left_behind()) {
            Some(fiber) => {
                fiber.park(record);
                Self::Parked(fiber)
            }
            None => {
                let sp = record.top().sp();
                record.block();
                Self::At(sp)
            }
        }
    }
}

impl Drop for Blocked {
    /// Nothing can be returned or unwound to: the caller may be JIT code.
    #[inline]
    fn drop(&mut self) {
        // Looked up afresh, since the stack may have moved to another carrier in an upcall.
        match (&*self, current_record()) {
            (&Self::Parked(fiber), _) => {
                // SAFETY: it lies in the frame of the `attach` that we are inside of.
                if let Err(error) = unsafe { &*fiber }.unpark() {
                    corrupt(format_args!("a fiber cannot leave `blocking`: {error}"));
                }
            }
            (&Self::At(sp), Some(record)) if record.top().sp() == sp => {
                record.wake(Activity::Running)
            }
            _ => corrupt(format_args!(
                "a registered stack switched away inside `blocking`, or a fiber lies within another stack"
            )),
        }
    }
}

impl BlockedAt {
    pub(super) fn wake(record: &CarrierRecord) -> Self {
        let scope = record.blocked_scope.get();
        record.wake(Activity::Running);
        // SAFETY: it has woken on that stack.
        Self { departure: keeping_errno(|| unsafe { record.top().take_departure() }), scope }
    }

    pub(super) fn block_again(&self, record: &CarrierRecord) {
        record.blocked_scope.set(self.scope);
        // SAFETY: the caller runs on that stack, inside the blocked region.
        unsafe { record.top().restore_departure(self.departure) };
        record.block();
    }
}

#[cfg(all(test, not(loom), target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn region_that_ends_on_a_stack_which_was_left_elsewhere_aborts() {
        testkit::aborts("switched away inside `blocking`", || {
            let switch = || current_record().unwrap().top().leave_at(StackAddr(64));
            crate::Registry::new().attach(|_| blocking(switch)).unwrap();
        });
    }
}
