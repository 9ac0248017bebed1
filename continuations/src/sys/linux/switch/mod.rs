//! Switching between stacks, with unwind rules that hold at every instruction.
//!
//! A profiler unwinds from wherever its signal lands. corosensei's switch moves the stack pointer in
//! inline assembly, which can have no rules of its own, and an unwinder that starts there crashes.
//!
//! ```text
//! +--------------+ <- bounds.high
//! | Link         |    leads to the registers that the resumer saved on its own stack
//! +--------------+
//! | frames       |
//! +--------------+
//! | Saved        |
//! +--------------+ <- the stack pointer of a context that is suspended
//! ```
//!
//! The compiler is told that a switch clobbers all other registers, so the frames have spilled them.

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod arch;
mod sanitizer;

use std::cell::Cell;
use std::{mem, ptr};

use stackwalk::{StackAddr, StackBounds};

use self::arch::Saved;
use self::sanitizer::Destination;
use crate::sys::Stop;

/// A stack that can be switched to, as its resumer sees it.
pub(crate) struct Context {
    /// Zero once it has ended.
    sp: StackAddr,
    link: *const Link,
    destination: Destination,
}

/// The same stack, as its own code sees it. It begins with a frame record, so that a chain of frame
/// pointers leads on to the resumer.
#[repr(C, align(16))]
pub(crate) struct Link {
    resumers_record: Cell<usize>,
    root: usize,
    resumer: Cell<Destination>,
}

impl Context {
    /// The first resume calls `entry`, which must not unwind.
    ///
    /// # Safety
    /// `bounds` is guarded memory, aligned to 16 bytes, that is the context's own now and whenever it runs.
    #[inline(always)]
    pub(crate) unsafe fn new<Entry: FnOnce() -> usize + Copy>(
        bounds: StackBounds,
        entry: Entry,
    ) -> Self {
        const { assert!(size_of::<Entry>() == size_of::<usize>(), "an entry is one word") };
        let (link, destination) = (Link::of(bounds).cast_mut(), Destination::of(bounds));
        let root = arch::root_address::<Entry>();
        // SAFETY: the memory is ours, and the entry is as large as a pointer.
        unsafe {
            let saved = link.cast::<Saved>().sub(1);
            link.write(Link { resumers_record: Cell::new(0), root, resumer: destination.into() });
            saved.write(Saved::at_root(root, link, mem::transmute_copy(&entry)));
            Self { sp: StackAddr(saved.addr()), link, destination }
        }
    }

    /// Runs it until it suspends or ends. A suspension that it is in gives `message`.
    ///
    /// # Safety
    /// It has not ended, and its bytes are in place.
    #[inline(always)]
    pub(crate) unsafe fn resume(&mut self, message: usize) -> Stop {
        // SAFETY: `sp` is where `new` or the last suspension left the registers.
        let (answer, sp) = unsafe {
            let departure = self.destination.depart();
            let stop = arch::resume(message, self.link, self.sp.0);
            departure.come_back();
            stop
        };
        self.sp = StackAddr(sp);
        if sp == 0 { Stop::Ended(answer) } else { Stop::Suspended(answer) }
    }

    /// Every callee-saved register of a suspended context lies at or above it.
    #[inline(always)]
    pub(crate) fn stack_pointer(&self) -> StackAddr {
        self.sp
    }

    pub(crate) fn has_started(&self) -> bool {
        self.sp.0 != self.link.addr() - size_of::<Saved>()
    }

    #[inline]
    pub(crate) fn has_ended(&self) -> bool {
        self.sp.0 == 0
    }
}

impl Link {
    /// Where that of a context with these bounds is, while its bytes are in place.
    #[inline]
    pub(crate) fn of(bounds: StackBounds) -> *const Self {
        ptr::with_exposed_provenance(bounds.high.0 - size_of::<Self>())
    }

    /// Makes the pending resume give `answer`, and returns the message of the next.
    ///
    /// # Safety
    /// The caller runs on this stack.
    #[inline(always)]
    pub(crate) unsafe fn suspend(&self, answer: usize) -> usize {
        // SAFETY: the resume that is running this stack has set the link.
        unsafe {
            let departure = self.resumer.get().depart();
            let message = arch::suspend(answer, self);
            self.resumer.set(departure.come_back());
            message
        }
    }

    /// Whether the frame with this stack pointer is older than the context's entry.
    pub(crate) fn is_older_than_entry(&self, sp: StackAddr) -> bool {
        sp.0 >= ptr::from_ref(self).addr()
    }
}

/// What the root calls. Nothing unwinds out of it; with the plain C ABI, it would have code for that.
///
/// # Safety
/// `entry` holds an `Entry`, and `link` is that of the running stack.
unsafe extern "C-unwind" fn start<Entry: FnOnce() -> usize>(
    entry: *const (),
    link: &Link,
) -> usize {
    // SAFETY: these are the first and last steps on this stack, and `Context::new` gave the word.
    unsafe {
        link.resumer.set(Destination::arrive());
        let answer = mem::transmute_copy::<_, Entry>(&entry)();
        link.resumer.get().depart_for_good();
        answer
    }
}
