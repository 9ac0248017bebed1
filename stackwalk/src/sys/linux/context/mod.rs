//! The registers of an interrupted thread.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod arch;

use std::fmt;

use crate::addr::{CodeAddr, StackAddr};
use crate::sys::Caller;

/// The registers of a thread at the instruction where a signal stopped it.
#[derive(Clone, Copy)]
pub struct Context<'a>(&'a libc::mcontext_t);

impl<'a> Context<'a> {
    /// How many bytes below [`sp`](Self::sp) may hold live data.
    pub const RED_ZONE: usize = arch::RED_ZONE;

    /// # Safety
    ///
    /// `frame` must be the third argument of a signal handler that does not return during `'a`.
    pub(super) unsafe fn new(frame: *const libc::ucontext_t) -> Self {
        // SAFETY: the handler has not returned, and nothing writes to it.
        Context(unsafe { &(*frame).uc_mcontext })
    }

    /// The address of the next instruction.
    pub fn pc(self) -> CodeAddr {
        CodeAddr(arch::pc(self.0))
    }

    /// The stack pointer.
    pub fn sp(self) -> StackAddr {
        StackAddr(arch::sp(self.0))
    }

    /// The lowest address of the stack that may hold live data.
    pub(crate) fn lowest_live(self) -> StackAddr {
        StackAddr(self.sp().0.saturating_sub(Self::RED_ZONE))
    }

    /// The frame pointer register. Code built without frame pointers keeps anything there.
    pub fn fp(self) -> StackAddr {
        StackAddr(arch::fp(self.0))
    }

    /// Where the caller of the interrupted function is recorded, if that function keeps a frame
    /// pointer in the usual way.
    ///
    /// # Safety
    ///
    /// The word at the stack pointer must be readable.
    pub(crate) unsafe fn caller(self) -> Caller {
        // SAFETY: the thread was running the code at its PC, so that code is mapped too.
        unsafe { arch::caller(self.0) }
    }

    /// Every register that can hold an address: the general ones, the PC, and the low 128 bits of
    /// the vector ones, to which compilers spill.
    pub fn registers(self) -> impl Iterator<Item = usize> + 'a {
        // SAFETY: `new` was given a frame that lives for `'a`.
        unsafe { arch::registers(self.0) }
    }
}

impl fmt::Debug for Context<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pc {}, sp {}, fp {}", self.pc(), self.sp(), self.fp())
    }
}
