//! aarch64, AAPCS64. `x86_64.rs` documents each function.

#[path = "aarch64_signing.rs"]
pub(crate) mod signing;

use super::Registers;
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

/// Compilers spill addresses to `d8` to `d15` too.
#[inline(always)]
pub(crate) fn save_registers(to: &mut MaybeUninit<Registers>) -> StackAddr {
    let sp;
    // SAFETY: it fills `to`.
    unsafe {
        asm!(
            "stp x19, x29, [x9]",
            "mov x9, sp",
            inout("x9") to.as_mut_ptr() => sp,
            out("x20") _, out("x21") _, out("x22") _, out("x23") _, out("x24") _,
            out("x25") _, out("x26") _, out("x27") _, out("x28") _, out("lr") _,
            out("v8") _, out("v9") _, out("v10") _, out("v11") _,
            out("v12") _, out("v13") _, out("v14") _, out("v15") _,
            options(preserves_flags),
        );
    }
    StackAddr(sp)
}

#[inline(always)]
pub(crate) fn store_inverted(to: &mut MaybeUninit<usize>, word: usize) {
    // SAFETY: it fills `to`.
    unsafe {
        asm!("mvn {0}, {0}", "str {0}, [{1}]", inout(reg) word => _, in(reg) to.as_mut_ptr(),
            options(nostack, preserves_flags));
    }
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

/// # Safety
/// The words are readable and aligned, and `to` has room for them elsewhere.
#[inline(always)]
pub(crate) unsafe fn copy_words(from: usize, to: *mut usize, count: usize) {
    for at in 0..count {
        // SAFETY: both ranges are good.
        unsafe { to.add(at).write(read_word(from + at * size_of::<usize>())) };
    }
}

/// # Safety
/// `addr` is mapped, writable and aligned, and the word is the caller's to change.
#[inline(always)]
pub(crate) unsafe fn write_word(addr: usize, word: usize) {
    // SAFETY: the address is writable, and an aligned store does not tear.
    unsafe { asm!("str {}, [{}]", in(reg) word, in(reg) addr, options(nostack, preserves_flags)) };
}

/// # Safety
/// As for `write_word`.
#[inline(always)]
pub(crate) unsafe fn write_half(addr: usize, half: u32) {
    // SAFETY: the address is writable.
    unsafe {
        asm!("str {:w}, [{}]", in(reg) half, in(reg) addr, options(nostack, preserves_flags))
    };
}

/// # Safety
/// As for `write_word`.
#[inline(always)]
pub(crate) unsafe fn zero_if_within(addr: usize, bias: usize, len: usize) -> bool {
    let biased: usize;
    // SAFETY: the word can be read, and is the caller's to change. `hint #7` strips its signature.
    unsafe {
        asm!("ldr lr, [{}]", "hint #7", "add lr, lr, {}", in(reg) addr, in(reg) bias, out("lr") biased,
            options(readonly, nostack, preserves_flags));
        if biased < len {
            write_word(addr, 0);
        }
    }
    biased < len
}

/// Code built with pointer authentication signs its return address in the bits that addresses leave
/// unused. Only the processor knows which those are.
#[inline(always)]
pub(crate) fn strip_signature(mut word: usize) -> usize {
    // SAFETY: `hint #7` is `xpaclri`, which changes only `lr`. Cores that cannot sign ignore it.
    unsafe { asm!("hint #7", inout("lr") word, options(pure, nomem, nostack, preserves_flags)) };
    word
}

/// Starts to bring the line at `addr` into the cache.
#[inline(always)]
pub fn prefetch(addr: usize) {
    // SAFETY: it is only a hint, and faults at no address.
    unsafe { asm!("prfm pldl1keep, [{}]", in(reg) addr, options(nomem, nostack, preserves_flags)) };
}

/// Whether this thread has a guarded control stack.
pub fn has_shadow_stack() -> bool {
    let mut features = 1_usize;
    // SAFETY: `hint #40` is `chkfeat x16`, which clears the bit of each feature that is on. Older cores ignore it.
    unsafe { asm!("hint #40", inout("x16") features, options(nomem, nostack, preserves_flags)) };
    features == 0
}

/// Whether these bytes may end with a call, so that the address after them may be a return address.
pub fn ends_with_call(&[.., a, b, c, d]: &[u8; 8]) -> bool {
    // `BL`; or `BLR`, with or without authentication.
    let instruction = u32::from_le_bytes([a, b, c, d]);
    instruction >> 26 == 0b10_0101 || instruction & 0xfeff_f000 == 0xd63f_0000
}
