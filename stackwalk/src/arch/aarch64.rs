//! aarch64, AAPCS64. `x86_64.rs` documents each function.

use crate::addr::StackAddr;
use std::arch::asm;
use std::mem::MaybeUninit;

#[inline(always)]
pub(crate) fn stack_pointer() -> StackAddr {
    let sp;
    // SAFETY: it only copies a register. Giving up the link register makes the caller save it first.
    unsafe { asm!("mov {}, sp", out(reg) sp, out("lr") _, options(nomem, preserves_flags)) };
    StackAddr(sp)
}

/// `x19` to `x30`, and `d8` to `d15`, to which compilers spill addresses too.
pub(crate) type Registers = [usize; 20];

#[inline(always)]
pub(crate) fn save_registers(to: &mut MaybeUninit<Registers>) -> StackAddr {
    let sp;
    // SAFETY: it fills `to`.
    unsafe {
        asm!(
            "stp x19, x20, [x9]",
            "stp x21, x22, [x9, #16]",
            "stp x23, x24, [x9, #32]",
            "stp x25, x26, [x9, #48]",
            "stp x27, x28, [x9, #64]",
            "stp x29, x30, [x9, #80]",
            "stp d8, d9, [x9, #96]",
            "stp d10, d11, [x9, #112]",
            "stp d12, d13, [x9, #128]",
            "stp d14, d15, [x9, #144]",
            "mov x9, sp",
            inout("x9") to.as_mut_ptr() => sp,
            options(preserves_flags),
        );
    }
    StackAddr(sp)
}

/// # Safety
/// `addr` is mapped, readable and aligned.
#[inline(always)]
pub(crate) unsafe fn read_word(addr: usize) -> usize {
    let word;
    // SAFETY: the address is readable, and an aligned load does not tear.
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

/// Code built with pointer authentication signs its return address in the bits that addresses leave
/// unused. Only the processor knows which those are.
#[inline(always)]
pub(crate) fn strip_signature(mut word: usize) -> usize {
    // SAFETY: `hint #7` is `xpaclri`, which changes only `lr`. Cores that cannot sign ignore it.
    unsafe { asm!("hint #7", inout("lr") word, options(pure, nomem, nostack, preserves_flags)) };
    word
}

#[inline(always)]
pub(crate) fn prefetch(addr: usize) {
    // SAFETY: it is only a hint, and faults at no address.
    unsafe { asm!("prfm pldl1keep, [{}]", in(reg) addr, options(nomem, nostack, preserves_flags)) };
}

/// # Safety
/// The memory beneath `sp` is unused stack, with room for the call. `sp` is aligned to 16 bytes.
pub(crate) unsafe fn call_on_stack(
    sp: StackAddr,
    function: unsafe extern "C" fn(*mut ()),
    argument: *mut (),
) {
    // SAFETY: the call cannot unwind, and preserves `x20`, from which the stack pointer comes back.
    unsafe {
        asm!("mov x20, sp", "mov sp, x1", "blr x2", "mov sp, x20",
            in("x0") argument, in("x1") sp.0, in("x2") function, out("x20") _, clobber_abi("C"));
    }
}
