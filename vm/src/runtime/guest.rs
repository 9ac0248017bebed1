//! The context of one stack that runs guest code.

use std::cell::{Cell, UnsafeCell};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::atomic::{Ordering::Acquire, fence};

use stackwalk::{Anchor, Anchors, Carrier, POLL_MASK};

use super::arch::{self, Call, Escape};
use super::code::current_body;
use super::continuation::Link;
use super::{Code, Fault, HandleKind, Machine, interpreter};
use crate::program::{Function, decode_frame, is_word};
use crate::report::{GuestFrame, wrong_count};

/// The size of the stack of `main`, of a task and of a continuation. Pages cost nothing until used.
pub(crate) const STACK_BYTES: usize = 16 << 20;

/// What is left beyond the limit. The check comes before a call, so this must hold the largest
/// frame of a callee, then a built-in or the compiler, then a signal handler.
const RESERVE_BYTES: usize = 1 << 20;

/// It lives in the stack's oldest frame. Compiled code finds it in the pinned register.
#[repr(C)]
pub(crate) struct Guest {
    pub(crate) stack_limit: usize,
    /// The current carrier's. [`Self::switching`] keeps it so.
    pub(crate) poll_word: Cell<*const u8>,
    pub(crate) escape: UnsafeCell<MaybeUninit<Escape>>,
    machine: NonNull<Machine>,
    anchors: Anchors,
    /// It takes no room, and means whichever carrier runs the stack now.
    pub(super) carrier: Carrier,
    /// Set if this is a continuation's stack.
    link: Option<NonNull<Link>>,
}

impl Guest {
    /// Makes `call` the oldest guest frame of the current stack. After a runtime error, or
    /// once the program has ended, the value is meaningless.
    ///
    /// # Safety
    ///
    /// The stack must be registered with `machine`, be [`STACK_BYTES`] long and hold no other guest
    /// frames. The call must have all its function's arguments.
    #[inline(always)]
    pub(crate) unsafe fn start(machine: &Machine, link: Option<&Link>, call: Call<'_>) -> i64 {
        let guest = Self::of_current_stack(machine, link);
        // SAFETY: the context is new and this stack's, and the target has just been loaded.
        unsafe { arch::enter(&guest, call.function.target(), call) }
    }

    /// Not inlined, or its spills would be part of every parked task.
    #[inline(never)]
    fn of_current_stack(machine: &Machine, link: Option<&Link>) -> Self {
        let carrier = Carrier::current().expect("guest code runs on carriers");
        Self {
            stack_limit: carrier.stack_bounds().low.0 + RESERVE_BYTES,
            poll_word: Cell::new(carrier.poll_word()),
            escape: UnsafeCell::new(MaybeUninit::uninit()),
            machine: machine.into(),
            anchors: carrier.anchors(),
            carrier,
            link: link.map(NonNull::from),
        }
    }

    /// Calls the current version of `function`.
    ///
    /// # Safety
    ///
    /// `function` must take this many arguments.
    #[inline]
    pub(crate) unsafe fn call(&self, function: &Function, args: &[i64]) -> i64 {
        match current_body(function).or_else(|| self.machine().code.body_for_call(function)) {
            // SAFETY: a `Guest` is used only on its own stack, and the body has just been loaded.
            Some(body) => unsafe { arch::call(self, body, Call::new(function, args)) },
            None => interpreter::run(self, function, args),
        }
    }

    #[inline(always)]
    pub(crate) fn machine(&self) -> &Machine {
        // SAFETY: `start` borrows the machine for as long as `self` exists.
        unsafe { self.machine.as_ref() }
    }

    pub(super) fn link(&self) -> Option<&Link> {
        // SAFETY: `start` borrows the link for as long as `self` exists.
        self.link.map(|link| unsafe { link.as_ref() })
    }

    /// Runs `work` with `anchor` shown to walkers.
    ///
    /// # Safety
    ///
    /// `anchor` must lie in the caller's frame and describe the stack truly.
    #[inline(always)]
    pub(crate) unsafe fn anchored<R>(&self, anchor: &Anchor, work: impl FnOnce() -> R) -> R {
        // SAFETY: this is our own stack. Only `raise` skips the pop, and it drops every anchor.
        unsafe { self.anchors.push(anchor) };
        let result = work();
        // SAFETY: it was pushed above.
        unsafe { self.anchors.pop(anchor) };
        result
    }

    /// The function that `handle` names, if it takes `count` arguments.
    #[inline]
    pub(crate) fn callee(&self, handle: i64, count: usize) -> Result<&Function, Fault> {
        let function = self.function(handle)?;
        if function.arity != count {
            return Err(Fault::other(wrong_count(&function.name, function.arity, count)));
        }
        Ok(function)
    }

    #[inline]
    pub(crate) fn function(&self, handle: i64) -> Result<&Function, Fault> {
        let functions = &self.machine().code.functions;
        let found = HandleKind::Function.index(handle).and_then(|index| functions.try_get(index));
        found
            .filter(|function| function.id.handle() == handle)
            .ok_or(Fault::NotA(HandleKind::Function, handle))
    }

    /// Runs `work`, which may move this stack to another carrier.
    #[inline(always)]
    pub(crate) fn switching<R>(&self, work: impl FnOnce() -> R) -> R {
        let result = work();
        self.poll_word.set(self.carrier.poll_word());
        result
    }

    /// The interpreter's twin of the checks that compiled code makes.
    #[inline]
    pub(crate) fn check_before_call(&self) -> Result<(), Fault> {
        let here = 0u8;
        if (&raw const here as usize) < self.stack_limit {
            return Err(Fault::StackOverflow);
        }
        self.poll()
    }

    #[inline]
    pub(crate) fn poll(&self) -> Result<(), Fault> {
        debug_assert_eq!(self.poll_word.get(), self.carrier.poll_word(), "an unnoticed switch");
        // SAFETY: the word is this carrier's, which is attached. As in compiled code, the load only
        // decides whether to look again with the proper ordering.
        let requests = unsafe { self.poll_word.get().read_volatile() } & POLL_MASK;
        if requests == 0 { Ok(()) } else { self.safepoint() }
    }

    /// Answers a walk, gives up the carrier if the time slice is over, and notices the program's end.
    #[inline(never)]
    pub(crate) fn safepoint(&self) -> Result<(), Fault> {
        self.carrier.safepoint();
        if self.carrier.take_yield_request() {
            self.switching(|| self.machine().tasks.scheduler.yield_now());
            // Pairs with the fence in `Ending::declare`.
            fence(Acquire);
        }
        self.check_running()
    }

    #[inline]
    pub(crate) fn check_running(&self) -> Result<(), Fault> {
        if self.machine().ending.has_ended() { Err(Fault::Ended) } else { Ok(()) }
    }

    /// Ends the program with `fault`, unless it has ended already, and abandons this stack's guest
    /// frames: [`Self::start`] returns. A continuation's resumer then finds the program ended.
    ///
    /// # Safety
    ///
    /// No frame younger than `start` may own anything that needs dropping.
    #[cold]
    #[inline(never)]
    pub(crate) unsafe fn raise(&self, fault: Fault) -> ! {
        self.record(fault);
        // SAFETY: this is our own stack, and every anchor on it lies in a frame that is about to go.
        unsafe { self.anchors.clear() };
        // SAFETY: guest frames and helpers own nothing, and `record` has dropped the fault.
        unsafe { arch::escape(self) }
    }

    #[inline(never)]
    fn record(&self, fault: Fault) {
        let machine = self.machine();
        if !machine.ending.has_ended() {
            let frames = self.backtrace(matches!(fault, Fault::StackOverflow));
            machine.end(Err(fault.into_error(machine, frames)));
        }
    }

    /// The frames of this stack and of those that resumed it, youngest first.
    fn backtrace(&self, overflowed: bool) -> Vec<GuestFrame> {
        let Code { functions, cache, .. } = &self.machine().code;
        let mut frames = Vec::new();
        for guest in std::iter::successors(Some(self), |guest| guest.link().map(Link::resumer)) {
            // SAFETY: all these stacks are mounted on this carrier.
            let mut found = unsafe { guest.anchors.frames(cache.code_range()) };
            found.retain(|&frame| !is_word(frame));
            if overflowed {
                found = crate::report::without_repeats(&found);
            }
            // SAFETY: this carrier is running.
            let decode = |frame| unsafe { decode_frame(functions, cache, frame) };
            frames.extend(found.into_iter().filter_map(decode));
        }
        frames
    }
}
