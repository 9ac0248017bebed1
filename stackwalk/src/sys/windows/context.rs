//! The registers of a suspended thread.

use crate::addr::{CodeAddr, StackAddr};
use crate::sys::Caller;
use std::fmt;
use windows_sys::Win32::System::Diagnostics::Debug::CONTEXT;

/// The registers of a thread at the instruction where it was stopped.
#[derive(Clone, Copy)]
pub struct Context<'a>(pub(super) &'a CONTEXT);

impl<'a> Context<'a> {
    /// How many bytes below [`sp`](Self::sp) may hold live data.
    pub const RED_ZONE: usize = 0;

    /// The address of the next instruction.
    pub fn pc(self) -> CodeAddr {
        CodeAddr(self.0.Rip as usize)
    }

    /// The stack pointer.
    pub fn sp(self) -> StackAddr {
        StackAddr(self.0.Rsp as usize)
    }

    pub(crate) fn lowest_live(self) -> StackAddr {
        super::stack::above_the_guard(self.sp())
    }

    /// The frame pointer register. Code built without frame pointers keeps anything there.
    pub fn fp(self) -> StackAddr {
        StackAddr(self.0.Rbp as usize)
    }

    /// # Safety
    /// The thread is running compiled code, on a stack that is still there.
    pub(crate) unsafe fn caller(self) -> Caller {
        // SAFETY: that code is mapped, and the word at the stack pointer is read only where it is a return address.
        unsafe { crate::sys::x86_64::caller(self.pc().0, self.sp().0, self.fp().0) }
    }

    /// Every register that can hold an address: the general ones, the PC, and the low 128 bits of
    /// the vector ones, to which compilers spill.
    pub fn registers(self) -> impl Iterator<Item = usize> + 'a {
        let CONTEXT {
            Rax,
            Rcx,
            Rdx,
            Rbx,
            Rsp,
            Rbp,
            Rsi,
            Rdi,
            R8,
            R9,
            R10,
            R11,
            R12,
            R13,
            R14,
            R15,
            Rip,
            ..
        } = self.0;
        let general =
            [Rax, Rcx, Rdx, Rbx, Rsp, Rbp, Rsi, Rdi, R8, R9, R10, R11, R12, R13, R14, R15, Rip];
        // SAFETY: both members of the union are plain numbers.
        let vectors = unsafe { &self.0.Anonymous.FltSave.XmmRegisters };
        let halves = vectors.iter().flat_map(|it| [it.Low as usize, it.High as usize]);
        general.into_iter().map(|&word| word as usize).chain(halves)
    }
}

impl fmt::Debug for Context<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pc {}, sp {}, fp {}", self.pc(), self.sp(), self.fp())
    }
}
