//! aarch64, AAPCS64. `x86_64.rs` documents each function.

use crate::StackAddr;
use std::arch::asm;

#[inline(always)]
pub(crate) fn stack_pointer() -> StackAddr {
    let sp;
    // SAFETY: it only copies a register. Giving up the link register makes the caller save it first.
    unsafe { asm!("mov {}, sp", out(reg) sp, out("lr") _, options(nomem, preserves_flags)) };
    StackAddr(sp)
}

#[inline(always)]
pub(crate) fn callee_saved_registers() -> [usize; 2] {
    let (x19, x29);
    // SAFETY: it only copies registers, and declares those that it gives up.
    unsafe {
        asm!(
            "mov x9, x19",
            "mov x10, x29",
            out("x9") x19, out("x10") x29,
            out("x20") _, out("x21") _, out("x22") _, out("x23") _, out("x24") _,
            out("x25") _, out("x26") _, out("x27") _, out("x28") _, out("lr") _,
            options(preserves_flags),
        );
    }
    [x19, x29]
}

/// # Safety
/// `addr` is mapped, readable and aligned.
#[inline(always)]
pub(crate) unsafe fn read_word(addr: usize) -> usize {
    let word;
    // SAFETY: the caller vouches for the address, and an aligned load does not tear.
    unsafe {
        asm!("ldr {}, [{}]", lateout(reg) word, in(reg) addr,
            options(readonly, nostack, preserves_flags));
    }
    word
}

#[inline(always)]
pub(crate) fn call_opaquely(function: extern "C" fn() -> *const ()) -> *const () {
    let result;
    // SAFETY: it is a C call of a safe function that cannot unwind.
    unsafe { asm!("blr x0", inout("x0") function => result, clobber_abi("C")) };
    result
}

/// Code built with pointer authentication saves its return address with a signature above bit 47.
/// Linux maps nothing that high unless asked to.
#[inline(always)]
pub(crate) fn strip_signature(word: usize) -> usize {
    word & ((1 << 48) - 1)
}

#[inline(always)]
pub(crate) fn prefetch(addr: usize) {
    // SAFETY: it is only a hint, and faults at no address.
    unsafe { asm!("prfm pldl1keep, [{}]", in(reg) addr, options(nomem, nostack, preserves_flags)) };
}
