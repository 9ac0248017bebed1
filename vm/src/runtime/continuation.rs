//! Guest continuations: who may resume or free one, and the link to whoever resumed it.

use std::cell::{Cell, UnsafeCell};
use std::ptr::NonNull;

use continuations::{Continuation, Portable, Resumed, StackPool, Suspender};
use parking_lot::{Mutex, MutexGuard};
use stackwalk::StackId;

use super::deferred::Deferred;
use super::{Fault, Guest, HandleKind, Outcome};
use crate::limits;

/// What a resume passes in.
struct Resumption {
    value: i64,
    resumer: NonNull<Guest>,
}

// SAFETY: it goes only from a resumer to its continuation, which move between threads together.
unsafe impl Send for Resumption {}

/// Lives on a continuation's own stack, and is read only while that is running.
pub(crate) struct Link {
    suspender: NonNull<Suspender<Resumption, i64>>,
    resumer: Cell<NonNull<Guest>>,
    /// How many continuations are running on this chain, with this one.
    depth: Cell<usize>,
}

impl Link {
    pub(super) fn resumer(&self) -> &Guest {
        // SAFETY: while this continuation runs, its resumer waits in `resume` with its stack at home.
        unsafe { self.resumer.get().as_ref() }
    }

    #[inline(always)]
    pub(super) fn suspend(&self, value: i64) -> i64 {
        // SAFETY: the suspender outlives the continuation's body, which owns this link.
        let Resumption { value, resumer } = unsafe { self.suspender.as_ref() }.suspend(value);
        self.resumed_by(resumer);
        value
    }

    #[inline]
    fn resumed_by(&self, resumer: NonNull<Guest>) {
        self.resumer.set(resumer);
        self.depth.set(depth(self.resumer()) + 1);
    }
}

#[inline]
fn depth(guest: &Guest) -> usize {
    guest.link().map_or(0, |link| link.depth.get())
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Vacant,
    /// Unstarted or suspended.
    Ready,
    /// Somebody is inside `resume`: it is running, or parked within a task's chain.
    Resumed,
    Finished,
}

#[derive(Default)]
struct Status {
    handle: i64,
    phase: Phase,
    stack: Option<StackId>,
    /// The stack that resumed it last.
    resumer: Option<StackId>,
}

/// Where a continuation's frames belong in a dump.
pub(crate) enum ContinuationState {
    Gone,
    Ready(StackId),
    Resumed { stack: StackId, resumer: StackId },
}

/// The continuation stays here while it runs, so that it is dropped with the table even if its
/// resumer is abandoned.
#[derive(Default)]
pub(crate) struct ContinuationSlot {
    /// Never held across a safepoint or a switch.
    status: Mutex<Status>,
    /// Belongs to the resumer while the phase is `Resumed`, and otherwise to the holder of the lock.
    continuation: UnsafeCell<Option<Portable<Resumption, i64>>>,
}

// SAFETY: `status` gives the continuation to one thread at a time.
unsafe impl Sync for ContinuationSlot {}

impl ContinuationSlot {
    /// Makes this vacant slot the continuation that `handle` names.
    pub(super) fn open(
        &self,
        handle: i64,
        stacks: &StackPool,
        call: Deferred,
    ) -> Result<(), Fault> {
        let body = move |suspender: &Suspender<_, _>, Resumption { resumer, .. }| {
            let link =
                Link { suspender: suspender.into(), resumer: resumer.into(), depth: 0.into() };
            link.resumed_by(resumer);
            // SAFETY: this is a fresh stack of the machine's pool, resumed by its guest code.
            unsafe { call.start(Some(&link)) }
        };
        let continuation =
            Continuation::new(stacks, body).map_err(|error| Fault::other(error.to_string()))?;
        let mut status = self.status.lock();
        *status =
            Status { handle, phase: Phase::Ready, stack: continuation.stack_id(), resumer: None };
        // SAFETY: we hold the lock. Guest frames keep nothing of a thread's across a switch.
        unsafe { *self.continuation.get() = Some(Portable::new(continuation)) };
        Ok(())
    }

    fn status(&self, handle: i64) -> Result<MutexGuard<'_, Status>, Fault> {
        Some(self.status.lock())
            .filter(|status| status.handle == handle && status.phase != Phase::Vacant)
            .ok_or(Fault::NotA(HandleKind::Continuation, handle))
    }

    #[inline(never)]
    fn claim(&self, guest: &Guest, handle: i64) -> Result<(), Fault> {
        // A resume is a call too: a program can recurse by nothing else.
        guest.poll()?;
        let limit = limits::CONTINUATION_DEPTH;
        if depth(guest) == limit {
            let message = format!("stack overflow: the limit is {limit} nested continuations");
            return Err(Fault::other(message));
        }
        let mut status = self.status(handle)?;
        match status.phase {
            Phase::Resumed => Err(in_use("resume")),
            Phase::Finished => Err(Fault::other("cannot resume a continuation that has finished")),
            _ => {
                status.phase = Phase::Resumed;
                status.resumer = Some(guest.carrier.stack_id());
                Ok(())
            }
        }
    }

    #[inline]
    pub(super) fn resume(&self, guest: &Guest, handle: i64, value: i64) -> Outcome {
        self.claim(guest, handle)?;
        // SAFETY: the claim has made the continuation ours.
        let continuation = unsafe { &mut *self.continuation.get() };
        let continuation = continuation.as_mut().expect("a ready slot is full");
        let (phase, value) =
            match continuation.resume(guest.carrier, Resumption { value, resumer: guest.into() }) {
                Resumed::Suspended(value) => (Phase::Ready, value),
                Resumed::Returned(value) => (Phase::Finished, value),
            };
        // Before the release, or another task could find that a failed continuation had returned.
        guest.check_running()?;
        self.status.lock().phase = phase;
        Ok(value)
    }

    pub(super) fn is_finished(&self, handle: i64) -> Result<bool, Fault> {
        Ok(self.status(handle)?.phase == Phase::Finished)
    }

    pub(super) fn close(&self, handle: i64) -> Result<(), Fault> {
        let mut status = self.status(handle)?;
        if status.phase == Phase::Resumed {
            return Err(in_use("free"));
        }
        // SAFETY: we hold the lock, and nobody is resuming it.
        let continuation = unsafe { (*self.continuation.get()).take() };
        *status = Status::default();
        // Giving up the stack may wait for a walker.
        drop(status);
        drop(continuation);
        Ok(())
    }

    pub(crate) fn state(&self) -> ContinuationState {
        let Status { phase, stack, resumer, .. } = *self.status.lock();
        match (phase, stack, resumer) {
            (Phase::Ready, Some(stack), _) => ContinuationState::Ready(stack),
            (Phase::Resumed, Some(stack), Some(resumer)) => {
                ContinuationState::Resumed { stack, resumer }
            }
            _ => ContinuationState::Gone,
        }
    }

    pub(crate) fn stack(&self) -> Option<StackId> {
        self.status.lock().stack
    }
}

#[cold]
fn in_use(verb: &str) -> Fault {
    Fault::other(format!("cannot {verb} a continuation that is running or parked within a task"))
}
