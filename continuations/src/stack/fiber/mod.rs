//! A stack that can be switched to, and that tells the registry of every switch.
//!
//! Continuations and tasks are both built on it. No value passes through the switch: they keep
//! theirs off the stack, so that any fiber can be left without knowing its types.
//!
//! A task parks from inside nested continuations one level at a time. The innermost fiber leaves;
//! whoever ran it unmounts it and [follows](Fiber::follow), leaving its own fiber in turn; and so on
//! out to the scheduler. Waking retraces those steps, so each mount is undone by the frame and the
//! thread that made it.
//!
//! 1. A fiber belongs to its *owner*, the one thread that may run it next. Nobody else touches its
//!    context or its stack's handle.
//! 2. Code on a fiber runs only inside its owner's `run`: the stack is then mounted and at home.
//! 3. While a fiber runs, its thread counts that fiber's panics and no others.
//! 4. The resumer exchanges the floating-point settings on both sides of the switch, so they take no
//!    room on a parked stack, and come back however the fiber stops.

mod dry_run;
mod panics;

use std::any::Any;
use std::cell::{Cell, UnsafeCell};
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::ptr;

use stackwalk::internal::Running;
use stackwalk::{Carrier, Registry, Stack, StackAddr, StackBounds, StackId};

use self::dry_run::{Forecast, forecast};
use self::panics::Panics;
pub(crate) use self::panics::is_panicking;
use crate::sys::{Context, FloatControl, Link, Stop};

/// What a panic carries.
pub(crate) type Payload = Box<dyn Any + Send>;

/// The least free stack with which a fiber is unwound: enough for the unwinder, and for the dynamic
/// linker if that has yet to bind it.
const ROOM_TO_UNWIND: usize = 24 << 10;

/// Why a fiber left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)]
pub(crate) enum Switch {
    /// For whoever resumed it.
    Suspend,
    /// For the scheduler. Somebody else will make the task runnable.
    Park,
    /// For the scheduler. The task is still runnable.
    Yield,
}

/// Why a fiber is run.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(usize)]
pub(crate) enum Order {
    GoOn,
    UnwindIfCertain,
    UnwindUnlessItAborts,
}

/// How a run of a fiber ended.
#[must_use]
pub(crate) enum Exit {
    Left(Switch),
    Returned,
    /// Boxed again, so that an exit fits in registers.
    Panicked(Box<Payload>),
}

/// What becomes of the frames of a fiber that will never be resumed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OnDrop {
    UnwindIfCertain,
    UnwindUnlessItAborts,
    Discard,
}

/// What may be done with the memory of an abandoned fiber.
#[derive(Clone, Copy, PartialEq, Eq)]
#[must_use]
pub(crate) enum Disposal {
    Reuse,
    /// The values at and above this address were not dropped, and safe code may still point at them.
    Leak(StackAddr),
}

/// The payload that unwinds an abandoned fiber.
struct Cancelled;

/// A fiber as its own code sees it. It lies at the base of the stack, where the registry's bounds
/// lead to it, so that a resume has no thread-local to keep up to date.
#[repr(transparent)]
pub(crate) struct ControlBlock(Link);

impl ControlBlock {
    /// Where the control block of a fiber with these bounds is, while its bytes are at home.
    #[inline]
    pub(crate) fn of(bounds: StackBounds) -> *const Self {
        Link::of(bounds).cast()
    }

    /// # Safety
    /// The caller runs on a fiber, and uses the result only there.
    #[inline]
    pub(crate) unsafe fn innermost<'a>(_carrier: Carrier) -> &'a Self {
        let bounds = Running::here()
            .unwrap_or_else(|misuse| panic!("{misuse}"))
            .coroutine_bounds()
            .expect("a task cannot leave its stack inside an `attach` to another registry");
        // SAFETY: the stack that the carrier mounted last is that fiber's.
        unsafe { &*Self::of(bounds) }
    }

    /// Switches back to whoever ran the fiber, and returns when it is run again.
    ///
    /// # Safety
    /// The caller runs on this fiber.
    #[inline(always)]
    pub(crate) unsafe fn leave(&self, switch: Switch) {
        // SAFETY: the caller runs on this fiber.
        unsafe {
            if is_panicking() {
                return self.leave_while_panicking(switch);
            }
            let order = self.0.suspend(switch as usize);
            if order != Order::GoOn as usize {
                unwind_or_refuse(order);
            }
        }
    }

    /// Takes the fiber's own panics along (rule 3).
    ///
    /// # Safety
    /// The caller runs on this fiber.
    #[cold]
    #[inline(never)]
    unsafe fn leave_while_panicking(&self, switch: Switch) {
        let _ours = Panics::take_from_thread();
        // SAFETY: the caller runs on this fiber.
        unsafe {
            if self.0.suspend(switch as usize) != Order::GoOn as usize {
                // A second panic out of the destructor that left would abort.
                self.refuse_to_unwind();
            }
        }
    }

    /// # Safety
    /// The caller runs on this fiber, which has been ordered to unwind.
    unsafe fn refuse_to_unwind(&self) -> ! {
        // SAFETY: the caller runs on this fiber.
        unsafe { self.0.suspend(Switch::Suspend as usize) };
        unreachable!("a fiber that refuses to unwind is destroyed")
    }
}

/// It finds the control block anew, so that a parked stack need not keep its address.
///
/// # Safety
/// The caller runs on a fiber, which has just been given `order`.
#[cold]
#[inline(never)]
unsafe fn unwind_or_refuse(order: usize) -> ! {
    let bounds = Carrier::current().expect("a fiber runs on a carrier").stack_bounds();
    // SAFETY: those are the bounds of the fiber that we run on (rule 2).
    let control = unsafe { &*ControlBlock::of(bounds) };
    let may_unwind = StackAddr::of_caller().0 - bounds.low.0 >= ROOM_TO_UNWIND
        && match forecast(&control.0) {
            Forecast::Unwinds => true,
            Forecast::Uncertain => order == Order::UnwindUnlessItAborts as usize,
            Forecast::Aborts => false,
        };
    if may_unwind {
        panic::resume_unwind(Box::new(Cancelled))
    }
    // SAFETY: we run on that fiber.
    unsafe { control.refuse_to_unwind() }
}

/// Not inlined, or its spills would be part of every parked stack.
#[cold]
#[inline(never)]
fn into_word(payload: Payload) -> usize {
    Box::into_raw(Box::new(payload)).expose_provenance()
}

/// It has no destructor: [`destroy`](Self::destroy) ends it.
pub(crate) struct Fiber {
    context: UnsafeCell<Context>,
    stack: UnsafeCell<ManuallyDrop<Stack>>,
    /// Those of the side that is not running (rule 4).
    float_control: Cell<FloatControl>,
    /// A task's, while it is parked. It lies here because a task's record has no other room.
    pub(crate) errno: Cell<i32>,
}

impl Fiber {
    /// # Safety
    /// `stack` has no frames and is bound to `bounds`: guarded memory, aligned to 16 bytes, that is
    /// the fiber's own whenever it runs, and now. What `entry` borrows lasts until it has used it.
    #[inline(always)]
    pub(crate) unsafe fn new(
        stack: Stack,
        bounds: StackBounds,
        float_control: FloatControl,
        entry: impl FnOnce() + Copy,
    ) -> Self {
        let catching =
            move || panic::catch_unwind(AssertUnwindSafe(entry)).map_or_else(into_word, |()| 0);
        Self {
            // SAFETY: the contracts are the same.
            context: UnsafeCell::new(unsafe { Context::new(bounds, catching) }),
            stack: UnsafeCell::new(ManuallyDrop::new(stack)),
            float_control: float_control.into(),
            errno: 0.into(),
        }
    }

    /// # Safety
    /// The caller is the owner, and the fiber is not running.
    #[inline]
    pub(crate) unsafe fn stack_id(&self) -> StackId {
        // SAFETY: only a run borrows the handle mutably, and the owner makes none now (rule 1).
        unsafe { &*self.stack.get() }.id()
    }

    /// Mounts the fiber, runs it until it leaves or ends, and unmounts it. The caller's panics are set
    /// aside meanwhile (rule 3). `prepare` is called just before the switch, and not if the mount panics.
    ///
    /// # Safety
    /// The caller is the owner. The fiber has not ended, and its bytes are at home. `prepare` neither
    /// switches nor panics.
    #[inline(never)]
    pub(crate) unsafe fn run(
        &self,
        order: Order,
        carrier: Carrier,
        prepare: impl FnOnce(),
    ) -> Exit {
        let _callers = is_panicking().then(Panics::take_from_thread);
        // SAFETY: the contracts are the same.
        unsafe { self.switch_to(order, carrier, FloatControl::current(), prepare) }
    }

    /// The quick form of [`run`](Self::run), for a caller that knows its floating-point settings.
    ///
    /// # Safety
    /// As for that, and the thread is not [panicking](is_panicking).
    #[inline(always)]
    pub(crate) unsafe fn switch_to(
        &self,
        order: Order,
        carrier: Carrier,
        callers: FloatControl,
        prepare: impl FnOnce(),
    ) -> Exit {
        // SAFETY: both are the owner's (rule 1).
        let (context, stack) = unsafe { (&mut *self.context.get(), &mut *self.stack.get()) };
        // SAFETY: we switch at once. It comes back to this frame, through `leave` or by ending.
        let mounted = unsafe { carrier.mount(stack) };
        prepare();
        // SAFETY: the switch follows at once, and the caller vouches for the context.
        let stop = unsafe {
            self.exchange_float_control(callers);
            context.resume(order as usize)
        };
        match stop {
            // SAFETY: the settings are the caller's again, the fiber's registers lie at or above its
            // stack pointer, and the answer is the `Switch` that `leave` gave.
            Stop::Suspended(answer) => unsafe {
                self.exchange_float_control(FloatControl::current());
                mounted.unmount_at(context.stack_pointer());
                Exit::Left(std::mem::transmute::<usize, Switch>(answer))
            },
            // SAFETY: the settings are the caller's, and any answer but zero came from `into_word`.
            Stop::Ended(answer) => unsafe {
                self.float_control.get().install();
                mounted.finish();
                match answer {
                    0 => Exit::Returned,
                    _ => Exit::Panicked(Box::from_raw(ptr::with_exposed_provenance_mut(answer))),
                }
            },
        }
    }

    /// # Safety
    /// As for [`FloatControl::install`], of the other side's settings.
    #[inline(always)]
    unsafe fn exchange_float_control(&self, current: FloatControl) {
        let others = self.float_control.get();
        if others != current {
            std::hint::cold_path();
            self.float_control.set(current);
            // SAFETY: the contracts are the same.
            unsafe { others.install() };
        }
    }

    /// Follows a run that ended in `exit` until the fiber suspends or ends, parking the caller
    /// whenever it parks.
    ///
    /// # Safety
    /// The caller has just run the fiber.
    #[inline(always)]
    pub(crate) unsafe fn follow(&self, carrier: Carrier, mut exit: Exit) -> Exit {
        while let Exit::Left(switch @ (Switch::Park | Switch::Yield)) = exit {
            // SAFETY: only code inside a task leaves in these ways, so the caller is inside it.
            unsafe { ControlBlock::innermost(carrier).leave(switch) };
            // SAFETY: the fiber has stayed the caller's while they were parked.
            exit = unsafe { self.run(Order::GoOn, carrier, || ()) };
        }
        exit
    }

    /// Deals with the frames of a fiber that has not ended and will not be resumed. It must be
    /// destroyed next.
    ///
    /// # Safety
    /// The caller is the owner, and the stack is of `registry`. To be unwound, its bytes are at home.
    pub(crate) unsafe fn abandon(&self, policy: OnDrop, registry: &Registry) -> Disposal {
        // SAFETY: it is the owner's (rule 1).
        let has_started = unsafe { &*self.context.get() }.has_started();
        let order = match policy {
            OnDrop::UnwindIfCertain if has_started => Order::UnwindIfCertain,
            OnDrop::UnwindUnlessItAborts if has_started => Order::UnwindUnlessItAborts,
            _ => return Disposal::Reuse,
        };
        // SAFETY: we own the fiber (rule 1), it is at home, and the carrier is of `registry`.
        let unwind = |carrier| unsafe { self.follow(carrier, self.run(order, carrier, || ())) };
        match cfg!(panic = "unwind").then(|| registry.attach(unwind)) {
            Some(Ok(Exit::Returned | Exit::Panicked(_))) => Disposal::Reuse,
            // SAFETY: it has left.
            _ => Disposal::Leak(unsafe { self.left_at() }),
        }
    }

    /// Ends the fiber without running anything on it, and gives back its stack with no frames.
    ///
    /// # Safety
    /// The caller is the owner, and the fiber is not used again.
    #[inline(always)]
    pub(crate) unsafe fn destroy(&self, bounds: StackBounds) -> Stack {
        // SAFETY: both are the owner's (rule 1), and the handle is taken once.
        unsafe {
            let mut stack = ManuallyDrop::take(&mut *self.stack.get());
            if !(*self.context.get()).has_ended() {
                stack.discard_frames();
                crate::sys::unpoison(&self.live_bytes(bounds));
            }
            stack
        }
    }

    /// The bytes that a fiber which has left needs in order to go on.
    ///
    /// # Safety
    /// The caller is the owner, and the fiber has left.
    #[inline]
    pub(crate) unsafe fn live_bytes(&self, bounds: StackBounds) -> Range<usize> {
        // SAFETY: the contracts are the same.
        unsafe { self.left_at() }.0..bounds.high.0
    }

    /// # Safety
    /// As for [`live_bytes`](Self::live_bytes).
    #[inline]
    pub(crate) unsafe fn left_at(&self) -> StackAddr {
        // SAFETY: it is the owner's (rule 1).
        unsafe { &*self.context.get() }.stack_pointer()
    }

    /// As [`Stack::relocate`].
    ///
    /// # Safety
    /// The caller is the owner, and keeps that method's contract.
    pub(crate) unsafe fn relocate(&self, copy: impl FnOnce() -> isize) {
        // SAFETY: the handle is the owner's (rule 1), and `copy` says where the live bytes are.
        unsafe { (**self.stack.get()).relocate(copy) }
    }
}
