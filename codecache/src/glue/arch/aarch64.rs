//! aarch64. The ABI leaves `x16` and `x17` free between a call and its callee.

use super::Registers;
use crate::code::Region;
use crate::glue::exit::{self, Exit};
use crate::glue::handler;
use crate::sys::convention::personality;
use stackwalk::CodeAddr;
use std::arch::naked_asm;

/// How many there are of each class.
pub(crate) const REGISTERS: usize = 32;

/// `x29`, `x30` and `sp`.
pub(crate) const FRAME_REGISTERS: [usize; 3] = [29, 30, 31];

/// Applies `stp` or `ldp` to pairs of registers, in the layout of [`Registers`] at `sp`.
macro_rules! registers {
    ($step:ident $($x:literal $y:literal),*; $($q:literal $r:literal),*) => {
        concat!(
            $(stringify!($step), " x", $x, ", x", $y, ", [sp, 8 * ", $x, "]\n",)*
            $(stringify!($step), " q", $q, ", q", $r, ", [sp, 256 + 16 * ", $q, "]\n",)*
        )
    };
    ($step:ident arguments) => {
        registers!($step 0 1, 2 3, 4 5, 6 7, 8 9, 16 17; 0 1, 2 3, 4 5, 6 7)
    };
    ($step:ident all) => {
        concat!(
            registers!($step arguments),
            registers!($step 10 11, 12 13, 14 15, 18 19, 20 21; 8 9, 10 11, 12 13, 14 15, 16 17, 18 19),
            registers!($step 22 23, 24 25, 26 27, 28 29; 20 21, 22 23, 24 25, 26 27, 28 29, 30 31),
        )
    };
}

/// `movz x9, stack_arguments`, and a jump to the shim with `host` in `x16`.
pub(crate) fn exit_to(host: CodeAddr, stack_arguments: u16) -> [u8; Region::EXIT_LEN] {
    let mut code = crate::arch::jump_with(host.0, CodeAddr(exit as *const () as usize));
    code[..4].copy_from_slice(&(0xd280_0009 | u32::from(stack_arguments) << 5).to_le_bytes());
    code
}

/// Calls `x16`, whose stack arguments take `x9` bytes, a multiple of 16. It does not sign its return address, so that
/// a diversion can change it.
#[unsafe(naked)]
unsafe extern "C-unwind" fn exit() {
    naked_asm!(
        ".cfi_startproc\n .cfi_personality 0x1b, .Lexuvia_exit_personality",
        "stp x29, x30, [sp, -16]!\n .cfi_def_cfa_offset 16\n .cfi_offset x29, -16\n .cfi_offset x30, -8",
        "mov x29, sp\n .cfi_def_cfa_register x29",
        "sub sp, sp, {EXIT} + 384",
        registers!(stp arguments),
        "mov x0, x29",
        "bl {enter}",
        registers!(ldp arguments),
        "sub sp, x29, {EXIT}",
        "cbz x9, 3f",
        "2: add x10, x29, x9",
        "ldp x10, x11, [x10]",
        "stp x10, x11, [sp, -16]!",
        "subs x9, x9, 16",
        "b.ne 2b",
        "3: blr x16",
        "sub sp, sp, 384",
        registers!(stp arguments),
        "mov x0, x29",
        "bl {leave}",
        registers!(ldp arguments),
        "mov sp, x29",
        "ldp x29, x30, [sp], 16\n .cfi_def_cfa sp, 0\n .cfi_restore x29\n .cfi_restore x30",
        "ret",
        ".cfi_endproc",
        // Only a local label is sure to be in reach of a relative address in a shared library.
        ".Lexuvia_exit_personality: b {personality}",
        enter = sym exit::enter,
        leave = sym exit::leave,
        personality = sym personality::<Exit>,
        EXIT = const size_of::<Exit>(),
    )
}

/// An exit to [`Carrier::safepoint`](stackwalk::Carrier::safepoint).
#[cfg(feature = "cranelift")]
#[unsafe(naked)]
pub(crate) unsafe extern "C-unwind" fn safepoint_exit() {
    naked_asm!(
        "mov x9, 0",
        "adr x16, 2f",
        "b {exit}",
        "2: b {safepoint}",
        exit = sym exit,
        safepoint = sym exit::safepoint,
    )
}

/// A pad has called it, and put the store's address in `x16` on the way.
#[unsafe(naked)]
pub(crate) unsafe extern "C-unwind" fn landing() {
    naked_asm!(
        ".cfi_startproc",
        "sub sp, sp, {FRAME}\n .cfi_def_cfa_offset {FRAME}",
        registers!(stp all),
        "add x0, sp, {FRAME}",
        "stp x30, x0, [sp, 8 * 30]\n .cfi_offset x30, 8 * 30 - {FRAME}",
        "mov x0, sp",
        "mov x1, x16",
        "mov x2, x30",
        "bl {land}",
        "str x0, [sp, 8 * 17]",
        registers!(ldp all),
        "ldr x30, [sp, 8 * 30]\n .cfi_restore x30",
        "add sp, sp, {FRAME}\n .cfi_def_cfa_offset 0",
        "br x17",
        ".cfi_endproc",
        land = sym handler::land,
        FRAME = const size_of::<Registers>(),
    )
}

/// The end of any epilogue. The hint is `xpaclri`, for a body that has signed its return address.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn leave_frame() {
    naked_asm!("mov sp, x29", "ldp x29, x30, [sp], 16", "hint 7", "ret")
}
