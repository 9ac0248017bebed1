//! A corosensei coroutine that tells the registry of every switch.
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
//!    coroutine or its stack's handle.
//! 2. Code on a fiber runs only inside its owner's `run`: the stack is then mounted and at home,
//!    and `start` has put the yielder in the control block.
//! 3. While a fiber runs, its thread counts that fiber's panics and no others.
//!
//! ```text
//! +------------------+ <- bounds.high
//! | ControlBlock     |    how code on the fiber leaves it
//! +------------------+ <- the base that corosensei is given
//! | corosensei's own |
//! | frames           |
//! +------------------+ <- the stack pointer of a fiber that has left
//! ```

mod panics;

use std::any::Any;
use std::cell::{Cell, UnsafeCell};
use std::mem::{self, ManuallyDrop};
use std::panic::{self, AssertUnwindSafe};
use std::ptr;

use corosensei::stack::StackPointer;
use corosensei::{CoroutineResult, Yielder};
use stackwalk::{Carrier, Registry, Stack, StackAddr, StackBounds, StackId};

use self::panics::Panics;
pub(crate) use self::panics::is_panicking;

/// What a panic carries.
pub(crate) type Payload = Box<dyn Any + Send>;

type Coroutine = corosensei::Coroutine<(), Switch, Option<Box<Payload>>, BorrowedStack>;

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
    /// Boxed again, so that an exit fits in registers.
    Panicked(Box<Payload>),
}

/// What becomes of the frames of a fiber that will never be resumed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OnDrop {
    Leak,
    Unwind,
    Discard,
}

/// What may be done with the memory of an abandoned fiber.
#[derive(Clone, Copy, PartialEq, Eq)]
#[must_use]
pub(crate) enum Disposal {
    Reuse,
    /// Its values were not dropped, and safe code may still point at them.
    Leak,
}

/// The payload that unwinds an abandoned fiber.
struct Cancelled;

/// Stack memory that somebody else owns.
struct BorrowedStack {
    base: StackPointer,
    /// Nothing else asks for it, and a million tasks would each pay a word.
    #[cfg(any(feature = "sanitizer", windows))]
    limit: StackPointer,
}

impl BorrowedStack {
    #[inline(always)]
    fn new(bounds: StackBounds) -> Self {
        let pointer = |address: StackAddr| StackPointer::new(address.0).expect("a stack is mapped");
        Self {
            base: pointer(bounds.high),
            #[cfg(any(feature = "sanitizer", windows))]
            limit: pointer(bounds.low),
        }
    }
}

// SAFETY: it is made only of guarded memory with aligned bounds.
unsafe impl corosensei::stack::Stack for BorrowedStack {
    #[inline]
    fn base(&self) -> StackPointer {
        self.base
    }

    #[inline]
    fn limit(&self) -> StackPointer {
        #[cfg(any(feature = "sanitizer", windows))]
        return self.limit;
        #[cfg(not(any(feature = "sanitizer", windows)))]
        return self.base;
    }

    #[cfg(windows)]
    fn teb_fields(&self) -> corosensei::stack::StackTebFields {
        crate::sys::teb_fields(self.limit.get()..self.base.get())
    }

    /// The next fiber asks the system again.
    #[cfg(windows)]
    fn update_teb_fields(&mut self, _limit: usize, _guarantee: usize) {}
}

/// A fiber as its own code sees it. It lies at the base of the stack, where the registry's bounds
/// lead to it, so that a resume has no thread-local to keep up to date.
#[repr(align(16))]
pub(crate) struct ControlBlock {
    /// Until the fiber starts, its entry lies here instead. The owner adds [`Self::CANCELLED`] to
    /// have the fiber unwind.
    yielder: Cell<*const Yielder<(), Switch>>,
}

impl ControlBlock {
    const CANCELLED: usize = 1;

    /// Where the control block of a fiber with these bounds is, while its bytes are at home.
    #[inline]
    pub(crate) fn of(bounds: StackBounds) -> *mut Self {
        ptr::with_exposed_provenance_mut(bounds.high.0 - size_of::<Self>())
    }

    /// # Safety
    /// The caller runs on a fiber, and uses the result only there.
    #[inline]
    pub(crate) unsafe fn innermost<'a>(carrier: Carrier) -> &'a Self {
        let bounds = carrier
            .coroutine_bounds()
            .expect("a task cannot leave its stack inside an `attach` to another registry");
        // SAFETY: the stack that the carrier mounted last is that fiber's.
        unsafe { &*Self::of(bounds) }
    }

    /// It is good only while the fiber runs.
    #[inline(always)]
    pub(crate) fn link(&self) -> ParentLink {
        ParentLink(self.yielder.get())
    }

    /// Switches back to whoever ran the fiber, and returns when it is run again.
    ///
    /// # Safety
    /// The caller runs on this fiber.
    #[inline(always)]
    pub(crate) unsafe fn leave(&self, switch: Switch) {
        // SAFETY: the link comes from the block of the fiber that we run on.
        unsafe { self.leave_by(self.link(), switch) }
    }

    /// # Safety
    /// As for [`leave`](Self::leave), and `link` is this fiber's.
    #[inline(always)]
    pub(crate) unsafe fn leave_by(&self, link: ParentLink, switch: Switch) {
        if is_panicking() {
            // SAFETY: the caller runs on this fiber.
            return unsafe { self.leave_while_panicking(switch) };
        }
        // SAFETY: the yielder is that of the running stack (rule 2).
        unsafe { (*link.0).suspend(switch) };
        self.unwind_if_cancelled();
    }

    /// Takes the fiber's own panics along (rule 3).
    ///
    /// # Safety
    /// The caller runs on this fiber.
    #[cold]
    #[inline(never)]
    unsafe fn leave_while_panicking(&self, switch: Switch) {
        // Now, before a cancellation can mark it.
        let link = self.link();
        let ours = Panics::take_from_thread();
        // SAFETY: the yielder is that of the running stack (rule 2).
        unsafe { (*link.0).suspend(switch) };
        // A second panic out of the destructor that left would abort, so the fiber is leaked.
        while self.is_cancelled() {
            // SAFETY: the yielder is still that of the running stack.
            unsafe { (*link.0).suspend(Switch::Suspend) };
        }
        drop(ours);
    }

    #[inline(always)]
    fn is_cancelled(&self) -> bool {
        self.yielder.get().addr() & Self::CANCELLED != 0
    }

    #[inline(always)]
    fn unwind_if_cancelled(&self) {
        if self.is_cancelled() {
            self.unwind();
        }
    }

    fn toggle_cancelled(&self) {
        self.yielder.set(self.yielder.get().map_addr(|address| address ^ Self::CANCELLED));
    }

    #[cold]
    fn unwind(&self) -> ! {
        // Destructors may park.
        self.toggle_cancelled();
        panic::resume_unwind(Box::new(Cancelled))
    }
}

/// What a fiber needs in order to leave. A switch cannot begin until it has been loaded, so a copy
/// that is one pointer nearer than the [`ControlBlock`] makes it quicker.
#[derive(Clone, Copy)]
pub(crate) struct ParentLink(*const Yielder<(), Switch>);

/// The stack pointer that corosensei saved as `coroutine` left.
///
/// The field is private, but it is the one word that `force_reset` clears. The search folds to a
/// constant, which leaves one load.
#[inline]
fn stack_pointer(coroutine: &Coroutine) -> StackAddr {
    type Words = [usize; size_of::<Coroutine>() / size_of::<usize>()];
    // On Windows it copies a few words from near one of them to near another.
    let mut scratch = [0_usize; 16];
    let filler =
        if cfg!(windows) { scratch.as_mut_ptr().wrapping_add(8).expose_provenance() } else { 1 };
    // SAFETY: the pinned version has only word-sized fields, so no padding, and each may hold the filler.
    // The probe is never dropped.
    let probe = unsafe {
        let mut probe = mem::transmute::<Words, ManuallyDrop<Coroutine>>([filler; _]);
        probe.force_reset();
        mem::transmute::<ManuallyDrop<Coroutine>, Words>(probe)
    };
    let mut index = 0;
    while probe[index] != 0 {
        index += 1;
    }
    // SAFETY: the index is that of one of the coroutine's words.
    StackAddr(unsafe { ptr::from_ref(coroutine).cast::<usize>().add(index).read() })
}

/// The oldest frame of ours. The compiler inlines next to nothing into corosensei's, which it takes
/// for cold code. A call that cannot unwind, with two words for arguments, keeps that one small.
///
/// # Safety
/// `control` is that of the fiber whose yielder this is, and holds a `Start` in the yielder's place.
#[inline(never)]
unsafe extern "C" fn start<Start: FnOnce()>(
    yielder: &Yielder<(), Switch>,
    control: *const ControlBlock,
) -> Option<Box<Payload>> {
    // SAFETY: the block lies at the base of the stack that we run on (rule 2).
    let place = unsafe { &(*control).yielder };
    // SAFETY: `Fiber::new` wrote a `Start` there, and a fiber starts once.
    let entry = unsafe { place.as_ptr().cast::<Start>().read() };
    place.set(yielder);
    panic::catch_unwind(AssertUnwindSafe(entry)).err().map(boxed)
}

/// Not inlined, or its spills would lie beneath every parked stack.
#[cold]
#[inline(never)]
fn boxed(payload: Payload) -> Box<Payload> {
    Box::new(payload)
}

/// It has no destructor: [`destroy`](Self::destroy) ends it.
pub(crate) struct Fiber {
    coroutine: UnsafeCell<ManuallyDrop<Coroutine>>,
    stack: UnsafeCell<ManuallyDrop<Stack>>,
    control: *const ControlBlock,
}

impl Fiber {
    /// # Safety
    /// `stack` has no frames and is bound to `bounds`: guarded memory, aligned to 16 bytes, that is
    /// the fiber's own whenever it runs, and now. What `entry` borrows lasts until it has used it.
    #[inline(always)]
    pub(crate) unsafe fn new<Start: FnOnce() + Copy>(
        stack: Stack,
        bounds: StackBounds,
        entry: Start,
    ) -> Self {
        const { assert!(size_of::<Start>() == size_of::<usize>(), "an entry is one word") };
        let control = ControlBlock::of(bounds);
        // SAFETY: the memory is the fiber's, and a word fits in the yielder's place.
        unsafe {
            control.write(ControlBlock { yielder: Cell::new(ptr::null()) });
            (*control).yielder.as_ptr().cast::<Start>().write(entry);
        }
        let memory = BorrowedStack::new(StackBounds { high: StackAddr(control.addr()), ..bounds });
        // SAFETY: it is this fiber's control block, and holds the entry.
        let start = move |yielder: &_, ()| unsafe { start::<Start>(yielder, control) };
        // SAFETY: the control block lasts as long as the stack, and `entry`'s borrows until their use.
        let coroutine = unsafe { Coroutine::with_stack_unchecked(memory, start) };
        Self {
            coroutine: UnsafeCell::new(ManuallyDrop::new(coroutine)),
            stack: UnsafeCell::new(ManuallyDrop::new(stack)),
            control,
        }
    }

    /// # Safety
    /// The caller is the owner, and the fiber is not running.
    #[inline]
    pub(crate) unsafe fn stack_id(&self) -> StackId {
        // SAFETY: only a run borrows the handle mutably, and the owner makes none now (rule 1).
        unsafe { &*self.stack.get() }.id()
    }

    /// # Safety
    /// As for [`stack_id`](Self::stack_id).
    #[inline]
    pub(super) unsafe fn has_ended(&self) -> bool {
        // SAFETY: it is the owner's (rule 1).
        unsafe { &*self.coroutine.get() }.done()
    }

    /// A second handle to the stack, which stays where it is when the fiber moves.
    ///
    /// # Safety
    /// As for [`stack_id`](Self::stack_id). The result is not used while the fiber runs, nor once it
    /// is destroyed. If it discards the frames, the fiber never runs again.
    pub(super) unsafe fn alias_stack(&self) -> ManuallyDrop<Stack> {
        // SAFETY: a handle only points at its slot and its registry, and this copy is never dropped.
        unsafe { self.stack.get().read() }
    }

    /// Mounts the fiber, runs it until it leaves or ends, and unmounts it.
    /// `prepare` is called just before the switch, and not if the mount panics.
    ///
    /// # Safety
    /// The caller is the owner. The fiber has not ended, and its bytes are at home. `prepare` neither
    /// switches nor panics.
    #[inline(always)]
    pub(crate) unsafe fn run(&self, carrier: Carrier, prepare: impl FnOnce()) -> Exit {
        // SAFETY: the contracts are the same.
        unsafe {
            if is_panicking() {
                self.run_while_panicking(carrier, prepare)
            } else {
                self.switch_to(carrier, prepare)
            }
        }
    }

    /// Sets the caller's panics aside meanwhile (rule 3).
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    #[cold]
    #[inline(never)]
    unsafe fn run_while_panicking(&self, carrier: Carrier, prepare: impl FnOnce()) -> Exit {
        let _callers = Panics::take_from_thread();
        // SAFETY: the contracts are the same.
        unsafe { self.switch_to(carrier, prepare) }
    }

    /// # Safety
    /// As for [`run`](Self::run), and the thread is not [panicking](is_panicking).
    #[inline(always)]
    pub(crate) unsafe fn switch_to(&self, carrier: Carrier, prepare: impl FnOnce()) -> Exit {
        // SAFETY: both are the owner's (rule 1).
        let (coroutine, stack) = unsafe { (&mut *self.coroutine.get(), &mut *self.stack.get()) };
        // SAFETY: we switch at once. It comes back to this frame, through `leave` or by ending.
        let mounted = unsafe { carrier.mount(stack) };
        prepare();
        match coroutine.resume(()) {
            CoroutineResult::Yield(switch) => {
                // SAFETY: corosensei pushes rbx and rbp, or x19 and x29, before it saves the pointer.
                // It declares the other registers clobbered, so the frames above have spilled them.
                unsafe { mounted.unmount_at(stack_pointer(coroutine)) };
                Exit::Left(switch)
            }
            CoroutineResult::Return(panic) => {
                mounted.finish();
                panic.map_or(Exit::Returned, Exit::Panicked)
            }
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
            exit = unsafe { self.run(carrier, || ()) };
        }
        exit
    }

    /// Deals with the frames of a fiber that has not ended and will not be resumed. A panic of one
    /// of their destructors goes no further.
    ///
    /// # Safety
    /// The caller is the owner, and the stack is of `registry`. To be unwound, its bytes are at home.
    pub(crate) unsafe fn abandon(&self, policy: OnDrop, registry: &Registry) -> Disposal {
        let unwind = |carrier| {
            // SAFETY: we own the fiber (rule 1), it is at home, and the carrier is of `registry`.
            unsafe {
                (*self.control).toggle_cancelled();
                !matches!(self.follow(carrier, self.run(carrier, || ())), Exit::Left(_))
            }
        };
        // SAFETY: it is the owner's (rule 1).
        let has_started = unsafe { &*self.coroutine.get() }.started();
        let is_clear = match policy {
            _ if !has_started => true,
            OnDrop::Discard => true,
            OnDrop::Unwind if cfg!(panic = "unwind") => match Carrier::current() {
                Some(carrier) => carrier.is_running_in(registry) && unwind(carrier),
                None => registry.attach(unwind).unwrap_or(false),
            },
            OnDrop::Unwind | OnDrop::Leak => false,
        };
        if is_clear { Disposal::Reuse } else { Disposal::Leak }
    }

    /// Ends the fiber without running anything on it, and gives back its stack with no frames.
    ///
    /// # Safety
    /// The caller is the owner, the memory is still mapped, and the fiber is not used again.
    #[inline(always)]
    pub(crate) unsafe fn destroy(&self) -> Stack {
        // SAFETY: both are the owner's (rule 1), and are taken once.
        let (mut coroutine, mut stack) = unsafe {
            (
                ManuallyDrop::take(&mut *self.coroutine.get()),
                ManuallyDrop::take(&mut *self.stack.get()),
            )
        };
        if !coroutine.done() {
            stack.discard_frames();
        }
        if cfg!(windows) {
            // Resetting and dropping would both touch the memory, which another fiber may have by now.
            mem::forget(coroutine);
        } else {
            // SAFETY: this only forgets the frames; `abandon` says whether their memory may be reused.
            unsafe { coroutine.force_reset() };
        }
        stack
    }

    /// The bytes that a fiber which has left needs in order to go on.
    ///
    /// # Safety
    /// The caller is the owner, and the fiber has left.
    #[inline]
    pub(crate) unsafe fn live_bytes(&self, bounds: StackBounds) -> std::ops::Range<usize> {
        // SAFETY: the contracts are the same.
        unsafe { self.left_at() }.0..bounds.high.0
    }

    /// How many of those lie beneath the control block.
    ///
    /// # Safety
    /// As for [`live_bytes`](Self::live_bytes).
    #[inline]
    pub(crate) unsafe fn own_bytes(&self) -> usize {
        // SAFETY: the contracts are the same.
        self.control.addr() - unsafe { self.left_at() }.0
    }

    /// # Safety
    /// As for [`live_bytes`](Self::live_bytes).
    #[inline]
    pub(crate) unsafe fn left_at(&self) -> StackAddr {
        // SAFETY: it is the owner's (rule 1).
        stack_pointer(unsafe { &*self.coroutine.get() })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn saved_stack_pointer_lies_just_below_the_frames_that_left() {
        let memory = crate::stack::StackMemory::map(1).unwrap();
        let stack = BorrowedStack::new(memory.bounds());
        let seen = std::rc::Rc::new(Cell::new(StackAddr(0)));
        let report = seen.clone();
        let mut coroutine = Coroutine::with_stack(stack, move |yielder, ()| {
            report.set(StackAddr::of_caller());
            yielder.suspend(Switch::Suspend);
            None
        });
        coroutine.resume(());
        let (saved, seen) = (stack_pointer(&coroutine), seen.get());
        assert!(saved < seen && seen.0 - saved.0 < 2048, "saved {saved}, but ran at {seen}");
        coroutine.resume(());
        assert_eq!(stack_pointer(&coroutine), StackAddr(0));
    }
}
