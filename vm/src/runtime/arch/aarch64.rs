//! aarch64. The pinned register is `x21`.

use std::arch::{asm, naked_asm};
use std::mem::offset_of;

use cranelift_codegen::isa::CallConv;
use stackwalk::CodeAddr;

use super::Call;
use crate::runtime::Guest;
use crate::runtime::helpers::{self, Helper};

pub(crate) const GUEST_CONVENTION: CallConv = CallConv::SystemV;

/// Cranelift's epilogues need no touching up here.
pub(crate) fn patch_epilogues(_code: &mut [u8], _returns: usize) {}

/// `sp`, the address to go on from, `x19` and `x29` at [`enter`]. Inline assembly cannot declare
/// the last two clobbered.
pub(crate) type Escape = [usize; 4];

/// # Safety
///
/// As for [`call`]. `guest` must not have been entered before.
#[inline(always)]
pub(crate) unsafe fn enter(guest: &Guest, target: CodeAddr, call: Call<'_>) -> i64 {
    let value;
    // SAFETY: a C call, which may also come back through `escape`; that restores the registers
    // saved here, and the other callee-saved ones are declared clobbered.
    unsafe {
        asm!(
            "mov x9, sp",
            "adr x10, 2f",
            "stp x9, x10, [x21, {escape}]",
            "stp x19, x29, [x21, {escape} + 16]",
            "blr x16",
            "2:",
            escape = const offset_of!(Guest, escape),
            in("x16") target.0,
            inout("x0") call.function => value,
            in("x1") call.words[0],
            in("x2") call.words[1],
            in("x3") call.words[2],
            in("x4") call.words[3],
            in("x5") call.words[4],
            inout("x21") guest => _,
            out("x9") _, out("x10") _,
            lateout("x20") _, lateout("x22") _, lateout("x23") _, lateout("x24") _,
            lateout("x25") _, lateout("x26") _, lateout("x27") _, lateout("x28") _,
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
    let value;
    // SAFETY: a C call, with the pinned register set as compiled code expects.
    unsafe {
        asm!(
            "blr x16",
            in("x16") target.0,
            inout("x0") call.function => value,
            in("x1") call.words[0],
            in("x2") call.words[1],
            in("x3") call.words[2],
            in("x4") call.words[3],
            in("x5") call.words[4],
            in("x21") guest,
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
        "ldp x9, x30, [x0, {escape}]",
        "ldp x19, x29, [x0, {escape} + 16]",
        "mov sp, x9",
        "mov x0, 0",
        "ret",
        escape = const offset_of!(Guest, escape),
    )
}

/// It returns through a frame record of its own, which is where a diversion can reach the return address.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn shim<H: Helper>() {
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, -16]!\n .cfi_def_cfa_offset 16\n .cfi_offset x29, -16\n .cfi_offset x30, -8",
        "mov x3, x21",
        "mov x4, x29",
        "add x5, sp, 8",
        "mov x29, sp",
        "bl {helper}",
        "ldp x29, x30, [sp], 16\n .cfi_def_cfa_offset 0\n .cfi_restore x29\n .cfi_restore x30",
        "ret",
        ".cfi_endproc",
        helper = sym helpers::from_compiled::<H>,
    )
}

/// Builds a frame around `$body` that keeps the argument registers, which lie in order at `sp`.
/// `$body` starts with the caller's frame pointer at `[x29]` and its return address above that.
macro_rules! with_registers_saved {
    ($($body:literal),* $(,)?) => {
        concat!(
            "stp x29, x30, [sp, -16]!\n .cfi_def_cfa_offset 16\n",
            ".cfi_offset x29, -16\n .cfi_offset x30, -8\n",
            "mov x29, sp\n .cfi_def_cfa_register x29\n",
            "stp x4, x5, [sp, -16]!\n stp x2, x3, [sp, -16]!\n stp x0, x1, [sp, -16]!\n",
            $($body, "\n",)*
            "ldp x0, x1, [sp], 16\n ldp x2, x3, [sp], 16\n ldp x4, x5, [sp], 16\n",
            "ldp x29, x30, [sp], 16\n .cfi_def_cfa sp, 0\n .cfi_restore x29\n .cfi_restore x30\n",
        )
    };
}

/// Guest code has no use for vector registers, and Cranelift allocates none of `x16` to `x18`, so
/// these are not kept.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn preserving_shim<H: Helper>() {
    naked_asm!(
        ".cfi_startproc",
        with_registers_saved!(
            "stp x6, x7, [sp, -16]!\n stp x8, x9, [sp, -16]!\n stp x10, x11, [sp, -16]!",
            "stp x12, x13, [sp, -16]!\n stp x14, x15, [sp, -16]!",
            "mov x3, x21",
            "ldr x4, [x29]",
            "add x5, x29, 8",
            "bl {helper}",
            "ldp x14, x15, [sp], 16\n ldp x12, x13, [sp], 16",
            "ldp x10, x11, [sp], 16\n ldp x8, x9, [sp], 16\n ldp x6, x7, [sp], 16",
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
            "mov x0, sp",
            "mov x1, x21",
            "ldr x2, [x29]",
            "add x3, x29, 8",
            "bl {without_body}",
            "mov x9, x0",
            "mov x16, x1",
        ),
        "cbz x16, 2f",
        "br x16",
        "2: mov x0, x9",
        "ret",
        ".cfi_endproc",
        without_body = sym helpers::call_without_body,
    )
}
