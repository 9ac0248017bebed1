//! x86-64. The pinned register is `r15`.

use std::arch::{asm, naked_asm};
use std::mem::offset_of;

use cranelift_codegen::isa::CallConv;
use stackwalk::CodeAddr;

use super::Call;
use crate::runtime::Guest;
use crate::runtime::helpers::{self, Helper};

/// The C convention with no callee-saved registers but `rbp` and the pinned one. Cranelift saves
/// those in the prologue, for all paths; this way a leaf path saves none, and a frame holds only
/// what is live across its guest calls.
pub(crate) const GUEST_CONVENTION: CallConv = CallConv::Winch;

/// Drops `mov rsp, rbp` from the epilogues of `code`, which has `returns` of them.
///
/// Cranelift has restored `rsp` by then. The move only makes it depend on the `rbp` that the last
/// callee popped, which chains every return to the one before and slows call-heavy code by half.
pub(crate) fn patch_epilogues(code: &mut [u8], returns: usize) {
    const MOV_POP_RET: [u8; 5] = [0x48, 0x89, 0xec, 0x5d, 0xc3];
    const NOP: [u8; 3] = [0x0f, 0x1f, 0x00];
    let found = (0..code.len()).filter(|&offset| code[offset..].starts_with(&MOV_POP_RET));
    let epilogues: Vec<_> = found.collect();
    // Otherwise a constant has the same bytes, and there is no telling which match it is.
    if epilogues.len() == returns {
        epilogues.into_iter().for_each(|offset| code[offset..][..NOP.len()].copy_from_slice(&NOP));
    }
}

/// `rsp` and `rbx` at [`enter`]. Inline assembly cannot declare `rbx` clobbered.
pub(crate) type Escape = [usize; 2];

/// # Safety
///
/// As for [`call`]. `guest` must not have been entered before.
#[inline(always)]
pub(crate) unsafe fn enter(guest: &Guest, target: CodeAddr, call: Call<'_>) -> i64 {
    let value;
    // SAFETY: whether the call returns or escapes, `rsp`, `rbx` and `rbp` are restored, and
    // all other registers are declared clobbered.
    unsafe {
        asm!(
            "mov [r15 + {escape}], rsp",
            "mov [r15 + {escape} + 8], rbx",
            "call rax",
            "mov rbx, [r15 + {escape} + 8]",
            escape = const offset_of!(Guest, escape),
            inout("rax") target.0 => value,
            in("rdi") call.function,
            in("rsi") call.words[0],
            in("rdx") call.words[1],
            in("rcx") call.words[2],
            in("r8") call.words[3],
            in("r9") call.words[4],
            inout("r15") guest => _,
            lateout("r12") _,
            lateout("r13") _,
            lateout("r14") _,
            clobber_abi("C"),
        );
    }
    value
}

/// # Safety
///
/// `guest` must be the running stack's, and `target` what the function's entry has held since the
/// last safepoint. The arguments must be as many as the function takes.
#[inline(always)]
pub(crate) unsafe fn call(guest: &Guest, target: CodeAddr, call: Call<'_>) -> i64 {
    /// Inline assembly could save `rbx` only by moving `rsp` behind an unwinder's back.
    #[unsafe(naked)]
    unsafe extern "C" fn keeping_rbx() {
        naked_asm!(
            ".cfi_startproc",
            "push rbx\n .cfi_def_cfa_offset 16\n .cfi_offset rbx, -16",
            "call rax",
            "pop rbx\n .cfi_def_cfa_offset 8\n .cfi_restore rbx",
            "ret",
            ".cfi_endproc",
        )
    }

    let value;
    // SAFETY: `rbx`, `rbp` and the pinned register are kept, and all others declared clobbered.
    unsafe {
        asm!(
            "call {keeping_rbx}",
            keeping_rbx = sym keeping_rbx,
            inout("rax") target.0 => value,
            in("rdi") call.function,
            in("rsi") call.words[0],
            in("rdx") call.words[1],
            in("rcx") call.words[2],
            in("r8") call.words[3],
            in("r9") call.words[4],
            in("r15") guest,
            lateout("r12") _,
            lateout("r13") _,
            lateout("r14") _,
            clobber_abi("C"),
        );
    }
    value
}

/// Makes [`enter`] return 0.
///
/// # Safety
///
/// `guest` must be the running stack's, and no frame younger than `enter` may need dropping.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn escape(guest: &Guest) -> ! {
    naked_asm!(
        "mov r15, rdi",
        "mov rcx, [rdi + {escape}]",
        "xor eax, eax",
        // Leave by the frame record of what `enter` called: a body or the fallback.
        "lea rsp, [rcx - 16]",
        "pop rbp",
        "ret",
        escape = const offset_of!(Guest, escape),
    )
}

/// Jumps rather than calls, so that it adds no frame to a parked stack.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn shim<H: Helper>() {
    naked_asm!(
        ".cfi_startproc",
        "mov rcx, r15",
        "mov r8, rbp",
        "mov r9, rsp",
        "jmp {helper}",
        ".cfi_endproc",
        helper = sym helpers::from_compiled::<H>,
    )
}

/// Builds a frame around `$body` that keeps the argument registers, which lie in order at `rsp`.
macro_rules! with_registers_saved {
    ($($body:literal),* $(,)?) => {
        concat!(
            "push rbp\n .cfi_def_cfa_offset 16\n .cfi_offset rbp, -16\n",
            "mov rbp, rsp\n .cfi_def_cfa_register rbp\n",
            "push r9\n push r8\n push rcx\n push rdx\n push rsi\n push rdi\n",
            $($body, "\n",)*
            "pop rdi\n pop rsi\n pop rdx\n pop rcx\n pop r8\n pop r9\n",
            "pop rbp\n .cfi_def_cfa rsp, 8\n .cfi_restore rbp\n",
        )
    };
}

/// Guest code has no use for vector registers, so these are not kept.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn preserving_shim<H: Helper>() {
    naked_asm!(
        ".cfi_startproc",
        with_registers_saved!(
            "push rax\n push rax\n push r10\n push r11",
            "mov rcx, r15",
            "mov r8, [rbp]",
            "lea r9, [rbp + 8]",
            "call {helper}",
            "pop r11\n pop r10\n pop rax\n pop rax",
        ),
        "ret",
        ".cfi_endproc",
        helper = sym helpers::from_compiled::<H>,
    )
}

#[unsafe(naked)]
pub(crate) unsafe extern "C" fn fallback() {
    naked_asm!(
        ".cfi_startproc",
        with_registers_saved!(
            "mov rdi, rsp",
            "mov rsi, r15",
            "mov rdx, [rbp]",
            "lea rcx, [rbp + 8]",
            "call {without_body}",
            "mov r11, rdx",
        ),
        "test r11, r11",
        "jz 2f",
        "jmp r11",
        "2: ret",
        ".cfi_endproc",
        without_body = sym helpers::call_without_body,
    )
}
