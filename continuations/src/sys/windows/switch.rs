//! Switching between stacks with corosensei, which keeps the thread's information block up to date.
//! `linux` says what each item is for.

use std::cell::Cell;
use std::hint::black_box;
use std::mem::{self, ManuallyDrop};
use std::ptr;

use corosensei::stack::{StackPointer, StackTebFields};
use corosensei::{CoroutineResult, Yielder};
use stackwalk::{StackAddr, StackBounds};

use super::teb_fields;
use crate::sys::Stop;

type Coroutine = corosensei::Coroutine<usize, usize, usize, BorrowedStack>;

/// Stack memory that somebody else owns.
struct BorrowedStack {
    base: StackPointer,
    limit: StackPointer,
}

// SAFETY: it is made only of guarded memory with aligned bounds.
unsafe impl corosensei::stack::Stack for BorrowedStack {
    #[inline]
    fn base(&self) -> StackPointer {
        self.base
    }

    #[inline]
    fn limit(&self) -> StackPointer {
        self.limit
    }

    fn teb_fields(&self) -> StackTebFields {
        teb_fields(self.limit.get()..self.base.get())
    }

    /// The next context asks the system again.
    fn update_teb_fields(&mut self, _limit: usize, _guarantee: usize) {}
}

/// Dropping the coroutine would touch its memory, which another may have by then.
pub(crate) struct Context(ManuallyDrop<Coroutine>);

#[repr(align(16))]
pub(crate) struct Link {
    yielder: Cell<*const Yielder<usize, usize>>,
    /// The stack pointer of the frame that called the entry.
    root: Cell<StackAddr>,
}

impl Context {
    /// # Safety
    /// As on Linux.
    #[inline(always)]
    pub(crate) unsafe fn new(bounds: StackBounds, entry: impl FnOnce() -> usize + Copy) -> Self {
        #[inline(never)]
        fn call(entry: impl FnOnce() -> usize) -> usize {
            entry()
        }

        let link = Link::of(bounds);
        let start = move |yielder: &Yielder<usize, usize>, _| {
            let (yielder, root) = (ptr::from_ref(yielder).into(), StackAddr::of_caller().into());
            // SAFETY: the place lies on the stack that we run on, outside corosensei's part.
            unsafe { link.cast_mut().write(Link { yielder, root }) };
            // No tail call, since `root` stands for this frame.
            black_box(call(entry))
        };
        let pointer = |address| StackPointer::new(address).expect("a stack is mapped");
        let stack = BorrowedStack { base: pointer(link.addr()), limit: pointer(bounds.low.0) };
        // SAFETY: whoever resumes it vouches for the memory, and for what `entry` borrows.
        Self(ManuallyDrop::new(unsafe { Coroutine::with_stack_unchecked(stack, start) }))
    }

    /// # Safety
    /// As on Linux.
    #[inline(always)]
    pub(crate) unsafe fn resume(&mut self, message: usize) -> Stop {
        match self.0.resume(message) {
            CoroutineResult::Yield(answer) => Stop::Suspended(answer),
            CoroutineResult::Return(answer) => Stop::Ended(answer),
        }
    }

    /// The field is private, but it is the one word that `force_reset` clears. The search folds to a
    /// constant, which leaves one load.
    #[inline]
    pub(crate) fn stack_pointer(&self) -> StackAddr {
        type Words = [usize; size_of::<Coroutine>() / size_of::<usize>()];
        // `force_reset` also copies a few words from near one field's address to near another's.
        let mut scratch = [0_usize; 16];
        let filler = scratch.as_mut_ptr().wrapping_add(8).expose_provenance();
        // SAFETY: the pinned version has only word-sized fields, so no padding, and each may hold the
        // filler. The probe is never dropped.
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
        StackAddr(unsafe { ptr::from_ref(&self.0).cast::<usize>().add(index).read() })
    }

    pub(crate) fn has_started(&self) -> bool {
        self.0.started()
    }

    #[inline]
    pub(crate) fn has_ended(&self) -> bool {
        self.0.done()
    }
}

impl Link {
    #[inline]
    pub(crate) fn of(bounds: StackBounds) -> *const Self {
        ptr::with_exposed_provenance(bounds.high.0 - size_of::<Self>())
    }

    /// # Safety
    /// As on Linux.
    #[inline(always)]
    pub(crate) unsafe fn suspend(&self, answer: usize) -> usize {
        // SAFETY: it was set as the running stack started.
        unsafe { &*self.yielder.get() }.suspend(answer)
    }

    pub(crate) fn is_older_than_entry(&self, sp: StackAddr) -> bool {
        sp >= self.root.get()
    }
}
