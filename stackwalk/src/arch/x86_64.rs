//! x86-64, with the System V convention or that of Windows.

use super::Registers;
use crate::addr::StackAddr;
use std::arch::asm;
use std::mem::MaybeUninit;

/// The caller's stack pointer. Every return address of its callers lies at or above it.
#[inline(always)]
pub(crate) fn stack_pointer() -> StackAddr {
    let sp;
    // SAFETY: it only copies a register. Without `nostack`, nothing is kept in the red zone.
    unsafe { asm!("mov {}, rsp", out(reg) sp, options(nomem, preserves_flags)) };
    StackAddr(sp)
}

/// Stores the callee-saved registers that the compiler reserves, makes it spill the others to the
/// caller's frame, and gives the stack pointer.
#[inline(always)]
pub(crate) fn save_registers(to: &mut MaybeUninit<Registers>) -> StackAddr {
    let sp;
    // SAFETY: it fills `to`. Without `nostack`, nothing is kept in the red zone.
    unsafe {
        asm!(
            "mov [rax], rbx",
            "mov [rax + 8], rbp",
            "mov rax, rsp",
            inout("rax") to.as_mut_ptr() => sp,
            out("r12") _, out("r13") _, out("r14") _, out("r15") _,
            // Only Windows has a callee save these. Elsewhere they seldom hold anything here.
            out("rdi") _, out("rsi") _, out("xmm6") _, out("xmm7") _, out("xmm8") _, out("xmm9") _,
            out("xmm10") _, out("xmm11") _, out("xmm12") _, out("xmm13") _, out("xmm14") _, out("xmm15") _,
            options(preserves_flags),
        );
    }
    StackAddr(sp)
}

/// Stores `!word`, and leaves no other copy of that in memory.
#[inline(always)]
pub(crate) fn store_inverted(to: &mut MaybeUninit<usize>, word: usize) {
    // SAFETY: it fills `to`.
    unsafe {
        asm!("not {0}", "mov [{1}], {0}", inout(reg) word => _, in(reg) to.as_mut_ptr(),
            options(nostack, preserves_flags));
    }
}

/// Reads a stack word as the machine sees it. It may be padding, or a local that its blocked owner
/// is changing, so Rust itself must not be the one to read it.
///
/// # Safety
/// `addr` is mapped, readable and aligned.
#[inline(always)]
pub(crate) unsafe fn read_word(addr: usize) -> usize {
    let word;
    // SAFETY: the address is readable, and an aligned load does not tear.
    unsafe {
        asm!("mov {}, [{}]", lateout(reg) word, in(reg) addr,
            options(readonly, nostack, preserves_flags));
    }
    word
}

/// Copies `count` stack words, as `read_word` would one by one. A sanitizer would check a call of `memcpy`, and at some
/// addresses `rep movsb` takes ten times as long.
///
/// # Safety
/// They are readable and aligned, and `to` has room for them elsewhere.
#[inline(always)]
pub(crate) unsafe fn copy_words(from: usize, to: *mut usize, count: usize) {
    const STEP: usize = 8;
    if count < STEP || !std::arch::is_x86_feature_detected!("avx") {
        // SAFETY: both ranges are good.
        return (0..count).for_each(|at| unsafe { to.add(at).write(read_word(from + at * 8)) });
    }
    // SAFETY: as above. It goes backwards, and its last step, at offset zero, may overlap the one before.
    unsafe {
        asm!(
            "2: vmovups ymm0, [rsi + rcx]", "vmovups ymm1, [rsi + rcx + 32]",
            "vmovups [rdi + rcx], ymm0", "vmovups [rdi + rcx + 32], ymm1",
            "sub rcx, 64", "ja 2b",
            "vmovups ymm0, [rsi]", "vmovups ymm1, [rsi + 32]",
            "vmovups [rdi], ymm0", "vmovups [rdi + 32], ymm1",
            "vzeroupper",
            in("rsi") from, in("rdi") to, in("rcx") (count - STEP) * 8,
            clobber_abi("sysv64"), options(nostack),
        );
    }
}

/// Changes a stack word in one store, since its blocked owner's signal handler may be reading it.
///
/// # Safety
/// `addr` is mapped, writable and aligned, and the word is the caller's to change.
#[inline(always)]
pub(crate) unsafe fn write_word(addr: usize, word: usize) {
    // SAFETY: the address is writable, and an aligned store does not tear.
    unsafe { asm!("mov [{}], {}", in(reg) addr, in(reg) word, options(nostack, preserves_flags)) };
}

/// # Safety
/// As for `write_word`.
#[inline(always)]
pub(crate) unsafe fn write_half(addr: usize, half: u32) {
    // SAFETY: the address is writable.
    unsafe {
        asm!("mov [{}], {:e}", in(reg) addr, in(reg) half, options(nostack, preserves_flags))
    };
}

/// Zeroes the word at `addr` if it is less than `len` once `bias` is added to it, and says whether it has. No register
/// or variable is left with that word.
///
/// # Safety
/// As for `write_word`.
#[inline(always)]
pub(crate) unsafe fn zero_if_within(addr: usize, mut bias: usize, len: usize) -> bool {
    // SAFETY: the word can be read, and is the caller's to change.
    unsafe {
        asm!("add {}, [{}]", inout(reg) bias, in(reg) addr, options(readonly, nostack));
        if bias < len {
            write_word(addr, 0);
        }
    }
    bias < len
}

/// Return addresses carry no signature here.
#[inline(always)]
pub(crate) fn strip_signature(word: usize) -> usize {
    word
}

/// Starts to bring the line at `addr` into the cache.
#[inline(always)]
pub fn prefetch(addr: usize) {
    // SAFETY: it is only a hint, and faults at no address.
    unsafe { asm!("prefetcht0 [{}]", in(reg) addr, options(nomem, nostack, preserves_flags)) };
}

/// Whether the processor checks this thread's returns against a second stack. A return to a changed address then faults.
pub fn has_shadow_stack() -> bool {
    let mut pointer = 0_usize;
    // SAFETY: it only reads a register. With no shadow stack, and on older processors, it does nothing.
    unsafe { asm!("rdsspq {}", inout(reg) pointer, options(nomem, nostack, preserves_flags)) };
    pointer != 0
}

/// Return addresses are never signed here.
pub(crate) mod signing {
    #[inline(always)]
    pub(crate) fn is_possible() -> bool {
        false
    }

    pub(crate) fn frame_pointer() -> usize {
        0
    }

    pub(crate) fn is_used_in(_code: &[u8]) -> bool {
        false
    }

    pub(crate) fn returns_unchecked(_pc: usize, _fetch: impl FnMut(usize) -> Option<u32>) -> bool {
        true
    }
}

/// Whether these bytes may end with a call, so that the address after them may be a return address.
pub fn ends_with_call(code: &[u8; 8]) -> bool {
    const DIRECT: u8 = 0xe8;
    /// Its opcode, which the next byte extends.
    const INDIRECT: u8 = 0xff;
    const TRAP: u8 = 0xcc;
    let is_indirect = |len: usize| code[8 - len] == INDIRECT && code[9 - len] >> 3 & 7 == 2;
    code[7] != TRAP && (code[3] == DIRECT || [2, 3, 4, 6, 7].into_iter().any(is_indirect))
}
