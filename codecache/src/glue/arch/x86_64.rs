//! x86-64. One text serves System V and Windows, and keeps the argument registers of both.

use super::Registers;
use crate::code::Region;
use crate::glue::exit::{self, Exit};
use crate::glue::handler;
use crate::sys::convention::{HOME_SPACE, per_system, personality};
use stackwalk::CodeAddr;
use std::arch::naked_asm;

/// How many there are of each class.
pub(crate) const REGISTERS: usize = 16;

/// `rbp` and `rsp`.
pub(crate) const FRAME_REGISTERS: [usize; 2] = [5, 4];

/// The register of a helper's argument.
macro_rules! argument {
    (0) => { per_system!(unix: "rdi", windows: "rcx") };
    (1) => { per_system!(unix: "rsi", windows: "rdx") };
    (2) => { per_system!(unix: "rdx", windows: "r8") };
}

/// Stores or loads registers in the layout of [`Registers`], which lies 32 bytes from `rsp`.
macro_rules! registers {
    (save $($number:literal $name:ident)*; $($vector:literal)*) => {
        concat!(
            $("mov [rsp + 32 + 8 * ", $number, "], ", stringify!($name), "\n",)*
            $("movaps [rsp + 160 + 16 * ", $vector, "], xmm", $vector, "\n",)*
        )
    };
    (load $($number:literal $name:ident)*; $($vector:literal)*) => {
        concat!(
            $("mov ", stringify!($name), ", [rsp + 32 + 8 * ", $number, "]\n",)*
            $("movaps xmm", $vector, ", [rsp + 160 + 16 * ", $vector, "]\n",)*
        )
    };
    ($step:ident results) => { registers!($step 0 rax 2 rdx; 0 1) };
    ($step:ident arguments) => {
        registers!($step 0 rax 1 rcx 2 rdx 6 rsi 7 rdi 8 r8 9 r9 10 r10 11 r11; 0 1 2 3 4 5 6 7)
    };
    ($step:ident all) => {
        concat!(
            registers!($step arguments),
            registers!($step 3 rbx 5 rbp 12 r12 13 r13 14 r14 15 r15; 8 9 10 11 12 13 14 15),
        )
    };
}

/// `mov r10d, stack_arguments; mov r11, host`, and a jump to the shim.
pub(crate) fn exit_to(host: CodeAddr, stack_arguments: u16) -> [u8; Region::EXIT_LEN] {
    let (bytes, jump) =
        (u32::from(stack_arguments), crate::arch::veneer(exit as *const () as usize));
    let code =
        [&[0x41, 0xba][..], &bytes.to_le_bytes(), &[0x49, 0xbb], &host.0.to_le_bytes(), &jump];
    code.concat().try_into().expect("an exit has one length")
}

/// Calls `r11`, whose stack arguments take `r10` bytes, a multiple of 16.
#[unsafe(naked)]
unsafe extern "C-unwind" fn exit() {
    naked_asm!(
        per_system!(
            unix: ".cfi_startproc\n .cfi_personality 0x1b, .Lexuvia_exit_personality /* {this} */",
            windows: ".seh_proc {this}\n .seh_handler {personality}, @unwind"
        ),
        "push rbp",
        per_system!(unix: ".cfi_def_cfa_offset 16\n .cfi_offset rbp, -16", windows: ".seh_pushreg rbp"),
        "mov rbp, rsp",
        per_system!(unix: ".cfi_def_cfa_register rbp", windows: ".seh_setframe rbp, 0\n .seh_endprologue"),
        "sub rsp, {EXIT} + 288",
        registers!(save arguments),
        concat!("mov ", argument!(0), ", rbp"),
        "call {enter}",
        registers!(load arguments),
        "lea rsp, [rbp - {EXIT}]",
        "test r10, r10",
        "jz 3f",
        "2: push qword ptr [rbp + r10 + 8 + {HOME_SPACE}]",
        "sub r10, 8",
        "jnz 2b",
        "3: sub rsp, {HOME_SPACE}",
        "call r11",
        "sub rsp, 192",
        registers!(save results),
        concat!("mov ", argument!(0), ", rbp"),
        "call {leave}",
        registers!(load results),
        "lea rsp, [rbp]",
        "pop rbp",
        per_system!(unix: ".cfi_def_cfa rsp, 8\n .cfi_restore rbp", windows: ""),
        "ret",
        // Only a local label is sure to be in reach of a relative address in a shared library.
        per_system!(unix: ".cfi_endproc\n .Lexuvia_exit_personality: jmp {personality}", windows: ".seh_endproc"),
        this = sym exit,
        enter = sym exit::enter,
        leave = sym exit::leave,
        personality = sym personality::<Exit>,
        EXIT = const size_of::<Exit>(),
        HOME_SPACE = const HOME_SPACE,
    )
}

/// An exit to [`Carrier::safepoint`](stackwalk::Carrier::safepoint).
#[cfg(feature = "cranelift")]
#[unsafe(naked)]
pub(crate) unsafe extern "C-unwind" fn safepoint_exit() {
    naked_asm!(
        "xor r10d, r10d",
        "lea r11, [rip + 2f]",
        "jmp {exit}",
        "2: jmp {safepoint}",
        exit = sym exit,
        safepoint = sym exit::safepoint,
    )
}

/// A pad has called it, and pushed the store's address on the way. It goes on by returning through that word.
#[unsafe(naked)]
pub(crate) unsafe extern "C-unwind" fn landing() {
    naked_asm!(
        per_system!(
            unix: ".cfi_startproc\n .cfi_def_cfa_offset 16 /* {this} */",
            windows: ".seh_proc {this}\n .seh_stackalloc 8"
        ),
        "sub rsp, {FRAME}",
        per_system!(unix: ".cfi_adjust_cfa_offset {FRAME}", windows: ".seh_stackalloc {FRAME}\n .seh_endprologue"),
        registers!(save all),
        "lea rax, [rsp + {FRAME} + 16]",
        registers!(save 4 rax;),
        concat!("lea ", argument!(0), ", [rsp + 32]"),
        concat!("mov ", argument!(1), ", [rsp + {FRAME}]"),
        concat!("mov ", argument!(2), ", [rsp + {FRAME} + 8]"),
        "call {land}",
        "mov [rsp + {FRAME}], rax",
        registers!(load all),
        "add rsp, {FRAME}",
        per_system!(unix: ".cfi_def_cfa_offset 16", windows: ""),
        "ret",
        per_system!(unix: ".cfi_endproc", windows: ".seh_endproc"),
        this = sym landing,
        land = sym handler::land,
        FRAME = const 32 + size_of::<Registers>(),
    )
}

/// The end of any epilogue.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn leave_frame() {
    naked_asm!("leave", "ret")
}
