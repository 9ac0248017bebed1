//! A corosensei coroutine that tells the registry of every switch.
//!
//! Continuations and tasks are both built on it. No value passes through the switch: they keep
//! theirs off the stack, so that any fiber can be left without knowing its types.
//!
//! A task parks from inside nested continuations one level at a time. The innermost fiber leaves;
//! the [`resume`](Fiber::resume) that ran it unmounts it and leaves its own fiber in turn; and so on
//! out to the scheduler. Waking retraces those steps, so each mount is undone by the frame and the
//! thread that made it.

use std::any::Any;
use std::cell::{Cell, UnsafeCell};
use std::mem::ManuallyDrop;
use std::panic::{self, AssertUnwindSafe};
use std::ptr;

use corosensei::stack::StackPointer;
use corosensei::{CoroutineResult, Yielder};
use stackwalk::{Anchors, Carrier, Registry, Stack, StackBounds, StackId};

use crate::local::Local;

/// What a panic carries.
pub(crate) type Payload = Box<dyn Any + Send>;

type Coroutine = corosensei::Coroutine<(), Switch, Option<Payload>, Borrowed>;

/// Why a fiber left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "scheduler"), allow(dead_code))]
pub(crate) enum Switch {
    /// For whoever resumed it.
    Suspend,
    /// For the scheduler. Somebody else will make the task runnable.
    Park,
    /// For the scheduler. The task is still runnable.
    Yield,
}

/// How a run of a fiber ended.
#[must_use]
pub(crate) enum Exit {
    Left(Switch),
    Returned,
    Panicked(Payload),
}

/// What becomes of the frames of a fiber that will never be resumed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OnDrop {
    Leak,
    Unwind,
    Discard,
}

/// What may be done with the memory of an abandoned fiber.
#[derive(PartialEq, Eq)]
#[must_use]
pub(crate) enum Remains {
    Reusable,
    /// Its values were not dropped, and safe code may still point at them.
    Pinned,
}

/// The payload that unwinds an abandoned fiber.
struct Cancelled;

/// Stack memory that somebody else owns.
struct Borrowed {
    base: StackPointer,
    limit: StackPointer,
}

// SAFETY: `Fiber::new` requires guarded memory with aligned bounds.
unsafe impl corosensei::stack::Stack for Borrowed {
    #[inline]
    fn base(&self) -> StackPointer {
        self.base
    }

    #[inline]
    fn limit(&self) -> StackPointer {
        self.limit
    }
}

/// It has no destructor: [`dismantle`](Self::dismantle) ends it.
///
/// Code on the fiber uses the `Cell`s and `anchors`. The rest belongs to its *owner*: the one thread
/// that may run it next, which the `unsafe` methods require the caller to be.
pub(crate) struct Fiber {
    coroutine: UnsafeCell<ManuallyDrop<Coroutine>>,
    stack: UnsafeCell<ManuallyDrop<Stack>>,
    /// Null until it has started.
    yielder: Cell<*const Yielder<(), Switch>>,
    anchors: Anchors,
    cancelled: Cell<bool>,
}

impl Fiber {
    /// # Safety
    /// `stack` has no frames and is bound to `bounds`: guarded memory, aligned to 16 bytes, that is
    /// the fiber's own whenever it runs, and now. The fiber does not move once it has run, and what
    /// `entry` borrows lasts until it has used it.
    #[inline]
    pub(crate) unsafe fn new(
        stack: Stack,
        bounds: StackBounds,
        entry: impl FnOnce() + Copy,
    ) -> Self {
        let pointer = |address| StackPointer::new(address).expect("a stack is mapped");
        let memory = Borrowed { base: pointer(bounds.high.0), limit: pointer(bounds.low.0) };
        let root = move |yielder: &Yielder<(), Switch>, ()| {
            // SAFETY: `run` has just made this fiber the innermost.
            unsafe { &*Local::current().innermost.get() }.yielder.set(yielder);
            panic::catch_unwind(AssertUnwindSafe(entry)).err()
        };
        Self {
            // SAFETY: the caller vouches for what `entry` borrows.
            coroutine: UnsafeCell::new(ManuallyDrop::new(unsafe {
                Coroutine::with_stack_unchecked(memory, root)
            })),
            anchors: stack.anchors(),
            stack: UnsafeCell::new(ManuallyDrop::new(stack)),
            yielder: Cell::new(ptr::null()),
            cancelled: Cell::new(false),
        }
    }

    pub(crate) fn anchors(&self) -> Anchors {
        self.anchors
    }

    /// # Safety
    /// The caller is the owner, and the fiber is not running.
    pub(crate) unsafe fn stack_id(&self) -> StackId {
        // SAFETY: the caller's promise.
        unsafe { &*self.stack.get() }.id()
    }

    /// Mounts the fiber, runs it until it leaves or ends, and unmounts it.
    ///
    /// # Safety
    /// The caller is the owner, and runs on a carrier of the stack's registry, whose thread `local`
    /// is of. The fiber has not ended, and its bytes are at home.
    #[inline(always)]
    pub(crate) unsafe fn run(&self, carrier: Carrier, local: &Local) -> Exit {
        // SAFETY: both are the owner's.
        let (coroutine, stack) = unsafe { (&mut *self.coroutine.get(), &mut *self.stack.get()) };
        // SAFETY: we switch at once. It comes back to this frame, through `leave` or by ending.
        let mounted = unsafe { carrier.mount(stack) };
        let outer = local.innermost.replace(self);
        let outcome = coroutine.resume(());
        local.innermost.set(outer);
        match outcome {
            CoroutineResult::Yield(switch) => {
                mounted.unmount();
                Exit::Left(switch)
            }
            CoroutineResult::Return(panic) => {
                mounted.finish();
                panic.map_or(Exit::Returned, Exit::Panicked)
            }
        }
    }

    /// Runs the fiber until it suspends or ends, parking the caller whenever it parks.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    #[inline(always)]
    pub(crate) unsafe fn resume(&self, carrier: Carrier) -> Exit {
        loop {
            // SAFETY: the caller's promise. A task migrates only among carriers of one registry.
            match unsafe { self.run(carrier, Local::current()) } {
                // SAFETY: only code inside a task leaves in these ways, so the caller is inside it.
                Exit::Left(switch @ (Switch::Park | Switch::Yield)) => unsafe {
                    Self::leave_innermost(switch);
                },
                exit => return exit,
            }
        }
    }

    /// Switches back to whoever ran the fiber, and returns when it is run again.
    ///
    /// # Safety
    /// The caller runs on this fiber.
    #[inline(always)]
    pub(crate) unsafe fn leave(&self, switch: Switch) {
        // SAFETY: the caller runs on this stack, whose root holds the yielder.
        unsafe {
            self.anchors.note_suspension();
            (*self.yielder.get()).suspend(switch);
        }
        if self.cancelled.get() {
            self.unwind();
        }
    }

    /// # Safety
    /// The caller runs on some fiber.
    #[inline(always)]
    pub(crate) unsafe fn leave_innermost(switch: Switch) {
        // SAFETY: the fiber that the caller runs on is the innermost.
        unsafe { (*Local::current().innermost.get()).leave(switch) }
    }

    #[cold]
    fn unwind(&self) -> ! {
        // Destructors may park.
        self.cancelled.set(false);
        panic::resume_unwind(Box::new(Cancelled))
    }

    /// Deals with the frames of a fiber that has not ended and will not be resumed. A panic of one
    /// of their destructors goes no further.
    ///
    /// # Safety
    /// The caller is the owner, and the stack is of `registry`. To be unwound, its bytes are at home.
    pub(crate) unsafe fn abandon(&self, policy: OnDrop, registry: &Registry) -> Remains {
        let unwind = |carrier| {
            self.cancelled.set(true);
            // SAFETY: the caller's promise, on a carrier of `registry`.
            !matches!(unsafe { self.resume(carrier) }, Exit::Left(_))
        };
        let is_clear = match policy {
            _ if self.yielder.get().is_null() => true,
            OnDrop::Discard => true,
            OnDrop::Unwind if cfg!(panic = "unwind") => match Carrier::current() {
                Some(carrier) => carrier.is_running_in(registry) && unwind(carrier),
                None => registry.attach(unwind).unwrap_or(false),
            },
            OnDrop::Unwind | OnDrop::Leak => false,
        };
        if is_clear { Remains::Reusable } else { Remains::Pinned }
    }

    /// Ends the fiber without running anything on it, and gives back its stack with no frames.
    ///
    /// # Safety
    /// The caller is the owner, the memory is still mapped, and the fiber is not used again.
    #[inline]
    pub(crate) unsafe fn dismantle(&self) -> Stack {
        // SAFETY: both are the owner's, and are taken once.
        let (mut coroutine, mut stack) = unsafe {
            (
                ManuallyDrop::take(&mut *self.coroutine.get()),
                ManuallyDrop::take(&mut *self.stack.get()),
            )
        };
        if !coroutine.done() {
            stack.discard_frames();
            // SAFETY: this only forgets the frames; `abandon` says whether their memory may be reused.
            unsafe { coroutine.force_reset() };
        }
        stack
    }
}

#[cfg(any(feature = "scheduler", loom))]
impl Fiber {
    /// The bytes that a fiber which has left needs in order to go on.
    ///
    /// corosensei keeps the stack pointer private, and a margin below our own reading of it would
    /// depend on inlining. But the coroutine is nothing but words, and of those that point into the
    /// stack it is the lowest.
    ///
    /// # Safety
    /// The caller is the owner, and the fiber has left.
    pub(crate) unsafe fn live_bytes(&self, bounds: StackBounds) -> std::ops::Range<usize> {
        const WORDS: usize = size_of::<Coroutine>() / size_of::<usize>();
        // SAFETY: the pinned version of corosensei has only word-sized fields, so no padding.
        let words = unsafe { self.coroutine.get().cast::<[usize; WORDS]>().read() };
        let inside = words.into_iter().filter(|&word| bounds.low.0 < word && word < bounds.high.0);
        inside.min().expect("a fiber that has left has a stack pointer")..bounds.high.0
    }

    /// As [`Stack::relocate`].
    ///
    /// # Safety
    /// The caller is the owner, and keeps that method's contract.
    pub(crate) unsafe fn relocate(&self, copy: impl FnOnce() -> isize) {
        // SAFETY: the caller's promise.
        unsafe { (**self.stack.get()).relocate(copy) }
    }
}
