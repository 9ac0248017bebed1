//! Continuations that the embedder resumes itself.

use std::cell::{Cell, UnsafeCell};
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::rc::Rc;
use std::{fmt, panic};

use stackwalk::{Anchors, Carrier, StackAddr, StackBounds, StackId};

use crate::error::Result;
use crate::stack::{
    ControlBlock, DedicatedStack, Disposal, Exit, Fiber, Order, StackMemory, StackPool, Switch,
    is_panicking,
};
use crate::sys::FloatControl;

/// Called once. A boxed `FnOnce` would be freed by its call's return, which never comes for a
/// continuation that is discarded.
type BoxedBody<In, Out> = Box<dyn FnMut(&Suspender<In, Out>, In) -> Out>;

/// How [`Continuation::resume`] ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resumed<Out> {
    /// It called [`Suspender::suspend`], and can be resumed again.
    Suspended(Out),
    /// Its body returned.
    Returned(Out),
}

/// A computation on a dedicated stack, which takes an `In` each time it is resumed and gives an `Out`
/// each time it stops.
///
/// Continuations nest: a body may resume another. [`StackConfig`](crate::StackConfig) says what
/// dropping a suspended one does. Its stack may hold anything, so it stays on its thread unless it is
/// made [`Portable`]:
///
/// ```compile_fail
/// fn send(continuation: continuations::Continuation<(), ()>) {
///     std::thread::spawn(move || drop(continuation));
/// }
/// ```
///
/// It has floating-point settings of its own, such as the rounding mode, which begin as its maker's.
/// It shares its resumer's `errno`.
///
/// On Linux a profiler may unwind from a signal at any instruction of a switch, and its backtrace goes on into the resumer.
/// On Windows a backtrace is exact only between switches.
pub struct Continuation<In, Out> {
    fiber: Fiber,
    /// The only owner: unlike a `Box`, it lets the body hold a reference meanwhile.
    suspender: Rc<Suspender<In, Out>>,
    /// `None` once the fiber is destroyed.
    memory: Option<StackMemory>,
    /// False once it has ended, and while it is parked within a task, which may be abandoned.
    resumable: bool,
    pool: StackPool,
}

/// A continuation, as its own body sees it. Its address does not change.
pub struct Suspender<In, Out> {
    input: Handoff<In>,
    output: Handoff<Out>,
    body: UnsafeCell<BoxedBody<In, Out>>,
    bounds: StackBounds,
    anchors: Anchors,
}

/// Holds a value for the length of a switch.
struct Handoff<T>(Cell<MaybeUninit<T>>);

impl<T> Handoff<T> {
    fn new() -> Self {
        Self(Cell::new(MaybeUninit::uninit()))
    }

    #[inline(always)]
    fn put(&self, value: T) {
        self.0.set(MaybeUninit::new(value));
    }

    /// # Safety
    /// A value has been put since the last was taken.
    #[inline(always)]
    unsafe fn take(&self) -> T {
        // SAFETY: `put` initialised it, and each value is taken once.
        unsafe { self.0.as_ptr().read().assume_init() }
    }
}

impl<In: 'static, Out: 'static> Continuation<In, Out> {
    /// Takes a stack from `pool`. The first [`resume`](Self::resume) calls `body` on it.
    pub fn new(
        pool: &StackPool,
        body: impl FnOnce(&Suspender<In, Out>, In) -> Out + 'static,
    ) -> Result<Self> {
        let DedicatedStack { stack, memory } = pool.take()?;
        let bounds = memory.bounds();
        let mut body = Some(body);
        let once = move |suspender: &Suspender<In, Out>, input| {
            body.take().expect("a continuation starts once")(suspender, input)
        };
        let suspender = Rc::new(Suspender {
            input: Handoff::new(),
            output: Handoff::new(),
            body: UnsafeCell::new(Box::new(once)),
            bounds,
            anchors: stack.anchors(),
        });
        let inside = Rc::as_ptr(&suspender);
        // SAFETY: only `resume` starts the fiber, and it has put an input and holds the `Rc`.
        let entry = move || unsafe { (*inside).run_body() };
        // SAFETY: the pool bound this stack to its memory.
        let fiber = unsafe { Fiber::new(stack, bounds, FloatControl::current(), entry) };
        Ok(Self { fiber, suspender, memory: Some(memory), resumable: true, pool: pool.clone() })
    }
}

impl<In, Out> Continuation<In, Out> {
    /// Runs it here until it suspends or returns. It is a safepoint.
    ///
    /// If the caller is a task and the continuation waits on a channel, sleeps or yields, both park,
    /// and this call may return on another carrier.
    ///
    /// # Panics
    /// If the body does; if it has finished; or if `carrier` is blocked or of another registry.
    #[inline(always)]
    pub fn resume(&mut self, carrier: Carrier, input: In) -> Resumed<Out> {
        assert!(self.resumable, "the continuation has finished");
        if is_panicking() {
            // SAFETY: as below.
            return unsafe { self.resume_while_panicking(carrier, input) };
        }
        let hand_over = || self.suspender.input.put(input);
        // SAFETY: `&mut self` makes us the owner, and the fiber is parked.
        match unsafe {
            self.fiber.switch_to(Order::GoOn, carrier, FloatControl::current(), hand_over)
        } {
            Exit::Left(Switch::Suspend) => {
                // SAFETY: `suspend` put it.
                Resumed::Suspended(unsafe { self.suspender.output.take() })
            }
            // SAFETY: it has just run.
            exit => unsafe { self.park_or_end(carrier, exit) },
        }
    }

    /// Apart, so that an ordinary resume need not merge its exit with this one's.
    ///
    /// # Safety
    /// It is resumable.
    #[cold]
    #[inline(never)]
    unsafe fn resume_while_panicking(&mut self, carrier: Carrier, input: In) -> Resumed<Out> {
        // SAFETY: as in `resume`.
        unsafe {
            let exit = self.fiber.run(Order::GoOn, carrier, || self.suspender.input.put(input));
            self.park_or_end(carrier, exit)
        }
    }

    /// The rest of a resume that has not simply suspended.
    ///
    /// # Safety
    /// The caller has just run the fiber.
    #[cold]
    #[inline(never)]
    unsafe fn park_or_end(&mut self, carrier: Carrier, exit: Exit) -> Resumed<Out> {
        self.resumable = false;
        // SAFETY: `&mut self` has kept us the owner since the run that gave `exit`.
        match unsafe { self.fiber.follow(carrier, exit) } {
            Exit::Left(_) => {
                self.resumable = true;
                // SAFETY: `suspend` put it.
                Resumed::Suspended(unsafe { self.suspender.output.take() })
            }
            Exit::Returned => {
                self.release_stack(Disposal::Reuse);
                // SAFETY: `run_body` put it.
                Resumed::Returned(unsafe { self.suspender.output.take() })
            }
            Exit::Panicked(payload) => {
                self.release_stack(Disposal::Reuse);
                panic::resume_unwind(*payload)
            }
        }
    }

    /// Whether its body has returned or panicked. Its stack is then back in the pool.
    pub fn is_finished(&self) -> bool {
        self.memory.is_none()
    }

    /// The name under which walks report its stack, until it has finished.
    pub fn stack_id(&self) -> Option<StackId> {
        // SAFETY: running it takes `&mut self`, and with the memory it still has its stack.
        self.memory.as_ref().map(|_| unsafe { self.fiber.stack_id() })
    }

    #[cold]
    fn release_stack(&mut self, disposal: Disposal) {
        let memory = self.memory.take().expect("a stack is released once");
        // SAFETY: we are the owner, and without the memory nothing uses the fiber again.
        let stack = unsafe { self.fiber.destroy(memory.bounds()) };
        self.pool.give(DedicatedStack { stack, memory }, disposal);
    }
}

impl<In, Out> Drop for Continuation<In, Out> {
    fn drop(&mut self) {
        /// The frames that are being unwound may park the task that drops them, and that task may
        /// then be unwound in turn.
        struct Release<'a, In, Out>(&'a mut Continuation<In, Out>, Option<Disposal>);
        impl<In, Out> Drop for Release<'_, In, Out> {
            fn drop(&mut self) {
                // SAFETY: without a disposal, the fiber has left to park that task.
                let leak = || Disposal::Leak(unsafe { self.0.fiber.left_at() });
                self.0.release_stack(self.1.unwrap_or_else(leak));
            }
        }

        if !self.is_finished() {
            let mut release = Release(self, None);
            let Self { fiber, pool, .. } = &*release.0;
            // SAFETY: we are the owner, and a dedicated stack is always at home.
            release.1 = Some(unsafe { fiber.abandon(pool.on_drop(), pool.registry()) });
        }
    }
}

impl<In, Out> Suspender<In, Out> {
    /// Makes the pending [`Continuation::resume`] give `output`, and returns the input of the next.
    ///
    /// Inside a [blocked region](stackwalk::blocking) it aborts the process.
    ///
    /// A destructor may call it during unwinding. The resumer does not then count as
    /// [panicking](std::thread::panicking), unless it already did at the resume.
    ///
    /// The standard library counts panics by thread, and one can be moved only by way of another thread. So whenever
    /// more stacks than ever before are parked in this state, a thread is started and joined. If that fails, the panic
    /// stays with the resumer. From the first such switch on, every switch is a little slower.
    ///
    /// Whoever made the [pool](StackPool::new) has promised that the stack now borrows no thread-local.
    ///
    /// # Panics
    /// If the caller is on another stack, such as that of a nested continuation.
    #[inline(always)]
    pub fn suspend(&self, output: Out) -> In {
        let is_here = self.bounds.contains(StackAddr::of_caller());
        assert!(is_here, "a continuation can be suspended only from its own stack");
        self.output.put(output);
        // SAFETY: the stack pointer is within this fiber's bounds, so we run on it.
        unsafe { (*ControlBlock::of(self.bounds)).leave(Switch::Suspend) };
        // SAFETY: `resume` put it. A drop makes `leave` unwind instead.
        unsafe { self.input.take() }
    }

    /// The list that code on this stack pushes its anchors on.
    pub fn anchors(&self) -> Anchors {
        self.anchors
    }

    /// The memory of this stack.
    pub fn bounds(&self) -> StackBounds {
        self.bounds
    }

    /// # Safety
    /// The caller runs on the fiber, an input has been put, and this is the only call.
    unsafe fn run_body(&self) {
        // SAFETY: this call is the only one, and nothing else touches the body until it is dropped.
        let body = unsafe { &mut *self.body.get() };
        // SAFETY: `resume` put the first input just before the switch.
        self.output.put(body(self, unsafe { self.input.take() }));
    }
}

/// A [`Continuation`] that may be resumed, or dropped, on any carrier of its registry.
#[derive(Debug)]
pub struct Portable<In, Out>(Continuation<In, Out>);

// SAFETY: `new` requires frames that hold nothing of a thread's, and the values are `Send`.
unsafe impl<In: Send, Out: Send> Send for Portable<In, Out> {}

impl<In, Out> Portable<In, Out> {
    /// # Safety
    /// The body is `Send`, and whenever it is suspended its frames hold nothing that belongs to a
    /// thread: no `Rc` shared with the outside, lock guard, reference to a thread-local, or panic
    /// that is unwinding. A function that is on the stack across a suspension reads thread-locals
    /// only through calls that are never inlined, since the compiler may reuse their addresses.
    pub unsafe fn new(continuation: Continuation<In, Out>) -> Self {
        Self(continuation)
    }

    /// As [`Continuation::resume`].
    #[inline(always)]
    pub fn resume(&mut self, carrier: Carrier, input: In) -> Resumed<Out> {
        self.0.resume(carrier, input)
    }
}

impl<In, Out> Deref for Portable<In, Out> {
    type Target = Continuation<In, Out>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<In, Out> fmt::Debug for Continuation<In, Out> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Continuation").field("stack", &self.stack_id()).finish()
    }
}

impl<In, Out> fmt::Debug for Suspender<In, Out> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Suspender").field("bounds", &self.bounds).finish_non_exhaustive()
    }
}
