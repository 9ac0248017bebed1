//! What an attached thread can do as a carrier.

use super::blocking::blocking;
use super::refuse;
use super::running::Running;
use crate::addr::{CodeAddr, StackBounds};
use crate::id::{CarrierId, StackId};
use crate::registry::Registry;
use crate::registry::{CarrierRecord, current_record};
use crate::stack::Anchors;
use crate::sync::Arc;
use std::fmt;
use std::marker::PhantomData;

/// Proof that this thread is attached to a [`Registry`].
///
/// It holds nothing: each method looks up the current thread, so one that a coroutine keeps across a
/// migration means the new carrier. Inside an `attach` to another registry, it means that one. A method panics if the thread is no longer attached.
///
/// It cannot be sent to another thread:
///
/// ```compile_fail
/// stackwalk::Registry::new().attach(|carrier| {
///     std::thread::spawn(move || carrier.safepoint());
/// });
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Carrier(PhantomData<*const ()>);

impl Carrier {
    pub(crate) fn assume_attached() -> Self {
        Self(PhantomData)
    }

    /// The proof, if this thread is attached.
    #[inline]
    pub fn current() -> Option<Self> {
        current_record().map(|_| Self::assume_attached())
    }

    #[inline]
    pub(crate) fn record<'a>(self) -> &'a CarrierRecord {
        current_record().expect("this thread is no longer attached to a registry")
    }

    /// This carrier's number.
    pub fn id(self) -> CarrierId {
        self.record().id
    }

    /// Whether a walk of `registry` would find a frame that the caller pushed now: this thread is
    /// attached to it, is not blocked, and runs on one of its stacks.
    #[inline]
    pub fn is_running_in(self, registry: &Registry) -> bool {
        Running::in_registry(registry).is_ok()
    }

    /// Answers a walk, if one is waiting for this carrier. Otherwise it is one load.
    #[inline]
    pub fn safepoint(self) {
        let record = self.record();
        if record.word.load().wants_safepoint() {
            record.reach_safepoint();
        }
    }

    /// As [`blocking`](crate::blocking). The bound keeps this proof, and so JIT code, out of `wait`:
    ///
    /// ```compile_fail
    /// stackwalk::Registry::new().attach(|carrier| carrier.blocking(|| carrier.safepoint()));
    /// ```
    #[inline]
    pub fn blocking<R>(self, wait: impl FnOnce() -> R + Send) -> R {
        blocking(wait)
    }

    /// Wraps the switch with which a coroutine suspends itself, so that walkers know where its live
    /// part ends and find its registers, wherever the switch saves them. They see no frame that
    /// `switch` itself pushes.
    ///
    /// # Panics
    /// If the caller is blocked, or not on the stack that this carrier mounted last; or if it has since
    /// attached to another registry on that stack.
    #[inline(always)]
    pub fn suspending<R>(self, switch: impl FnOnce() -> R) -> R {
        Running::suspending(false, switch).unwrap_or_else(refuse)
    }

    /// The stack that this carrier mounted last, or else its own.
    pub fn stack_id(self) -> StackId {
        self.record().top().own_word().id()
    }

    /// The memory of that stack. For a carrier's own, it is the part younger than `attach`. For a fiber
    /// that was never registered, it is as much of that part as has been seen in use.
    ///
    /// # Panics
    /// If the caller is blocked, or not on that stack.
    #[inline]
    pub fn stack_bounds(self) -> StackBounds {
        Running::here().unwrap_or_else(refuse).0.top().bounds.get()
    }

    /// The anchors of that stack. Take them afresh in each `attach`: on a fiber that was never registered,
    /// those of an outer one are not walked for it.
    #[inline]
    pub fn anchors(self) -> Anchors {
        Anchors::of(self.record().top())
    }

    /// The byte that JIT code tests against [`POLL_MASK`](crate::POLL_MASK). It is this thread's, so fetch it again
    /// after anything that may have moved the caller to another carrier, and after each `attach`.
    #[inline]
    pub fn poll_word(self) -> *const u8 {
        std::ptr::from_ref(&self.record().word).cast()
    }

    /// Whether [`CarrierHandle::request_yield`] was called since this last returned true.
    #[inline]
    pub fn take_yield_request(self) -> bool {
        self.record().word.take_yield_request()
    }

    /// A handle for other threads.
    pub fn handle(self) -> CarrierHandle {
        CarrierHandle(self.record().share())
    }
}

/// Keeps `code`, which host code has just loaded, good until this thread's next safepoint, even if it is interrupted.
#[inline]
pub fn note_loaded(code: CodeAddr) -> CodeAddr {
    current_record().inspect(|record| record.note_loaded(code));
    code
}

/// Another thread's view of a carrier. It is harmless once that carrier has left.
#[derive(Clone)]
pub struct CarrierHandle(Arc<CarrierRecord>);

impl CarrierHandle {
    /// The carrier's number.
    pub fn id(&self) -> CarrierId {
        self.0.id
    }

    /// Makes the carrier's polls fire until it calls [`Carrier::take_yield_request`]. A scheduler
    /// preempts with this.
    pub fn request_yield(&self) {
        self.0.word.request_yield();
    }
}

impl fmt::Debug for CarrierHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CarrierHandle").field(&self.id()).finish()
    }
}
