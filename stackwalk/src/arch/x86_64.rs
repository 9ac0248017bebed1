//! x86-64, System V ABI.

use crate::StackAddr;
use std::arch::asm;

/// The caller's stack pointer. Every return address of its callers lies at or above it.
#[inline(always)]
pub(crate) fn stack_pointer() -> StackAddr {
    let sp;
    // SAFETY: it only copies a register. Without `nostack`, nothing is kept in the red zone.
    unsafe { asm!("mov {}, rsp", out(reg) sp, options(nomem, preserves_flags)) };
    StackAddr(sp)
}

/// The callee-saved registers that the compiler reserves. It is made to spill the others to the
/// caller's frame.
#[inline(always)]
pub(crate) fn callee_saved_registers() -> [usize; 2] {
    let (rbx, rbp);
    // SAFETY: it only copies registers, and declares those that it gives up.
    unsafe {
        asm!(
            "mov rax, rbx",
            "mov rcx, rbp",
            out("rax") rbx, out("rcx") rbp,
            out("r12") _, out("r13") _, out("r14") _, out("r15") _,
            options(preserves_flags),
        );
    }
    [rbx, rbp]
}

/// Reads a stack word as the machine sees it. It may be padding, or a local that its blocked owner
/// is changing, so Rust itself must not be the one to read it.
///
/// # Safety
/// `addr` is mapped, readable and aligned.
#[inline(always)]
pub(crate) unsafe fn read_word(addr: usize) -> usize {
    let word;
    // SAFETY: the caller vouches for the address, and an aligned load does not tear.
    unsafe {
        asm!("mov {}, [{}]", lateout(reg) word, in(reg) addr,
            options(readonly, nostack, preserves_flags));
    }
    word
}

/// Calls `function` where no optimisation can inline it, or merge the call with another.
#[inline(always)]
pub(crate) fn call_opaquely(function: extern "C" fn() -> *const ()) -> *const () {
    let result;
    // SAFETY: it is a C call of a safe function that cannot unwind.
    unsafe { asm!("call rax", inout("rax") function => result, clobber_abi("C")) };
    result
}

/// Return addresses carry no signature here.
#[inline(always)]
pub(crate) fn strip_signature(word: usize) -> usize {
    word
}

/// Starts to bring the line at `addr` into the cache.
#[inline(always)]
pub(crate) fn prefetch(addr: usize) {
    // SAFETY: it is only a hint, and faults at no address.
    unsafe { asm!("prefetcht0 [{}]", in(reg) addr, options(nomem, nostack, preserves_flags)) };
}
