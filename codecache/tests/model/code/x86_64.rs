//! The body for x86-64, in either system's convention.

use super::{CELL, DIRECT, EXIT, LABEL, Layout, Step, WORD};
use dynasmrt::{DynasmApi, DynasmLabelApi, VecAssembler, dynasm};

/// The alignments and the return column, then: the frame begins 16 bytes past `rbp`, with the return address and `rbp`.
pub(super) const UNWIND_RULES: &[u8] = &[1, 0x78, 16, 0x0c, 6, 16, 0x90, 1, 0x86, 2];

#[allow(clippy::useless_conversion, reason = "`dynasm!` converts each register number")]
pub(super) fn assemble() -> Layout {
    let [step, second] = testkit::host::code::ARGUMENTS;
    let third: u8 = if cfg!(windows) { 8 } else { 2 };
    let mut code = VecAssembler::<dynasmrt::x64::X64Relocation>::new(0);
    let (mut doors, mut returns) = (Vec::new(), Vec::new());
    dynasm!(code; .arch x64
        ; ->start:
        ; nop
        ; push rbp
        ; mov rbp, rsp
        ; push QWORD [Rq(step) + 8]
        ; push Rq(step)
        ; sub rsp, 32
        ; lea r11, [->start]
        ; mov rax, [r11 + LABEL as i32]
        ; mov [Rq(step) + 24], rax
        ; mov rax, [r11 + WORD as i32]
        ; mov [Rq(step) + 32], rax
        ; lea r10, [r11 + EXIT as i32]
        ; cmp QWORD [Rq(step) + 16], 0
        ; cmovne r10, [Rq(step) + 16]
        ; mov rax, [Rq(step)]
        ; add rax, r11
        ; add Rq(step), size_of::<Step>() as i32
        ; mov Rq(second), rbp
        ; jmp rax
    );
    for door in 0..6 {
        if door < 2 {
            dynasm!(code; .arch x64; .align 8);
        }
        doors.push(code.offset().0);
        match door {
            0 | 1 => dynasm!(code; .arch x64; call ->start),
            2 => dynasm!(code; .arch x64; call QWORD [r11 + DIRECT as i32]),
            3 => dynasm!(code; .arch x64; mov rax, [r11 + CELL as i32]; call QWORD [rax]),
            _ => dynasm!(code; .arch x64; lea Rq(third), [>back]; call r10; back:),
        }
        returns.push(code.offset().0);
        dynasm!(code; .arch x64; jmp BYTE ->end);
    }
    doors.push(code.offset().0);
    dynasm!(code; .arch x64
        ; ->end:
        ; mov r11, [rbp - 16]
        ; mov rax, [rbp - 8]
        ; mov [r11 + 8], rax
        ; mov QWORD [r11 + 40], 1
        ; leave
        ; ret
    );
    Layout { code: code.finalize().unwrap(), second_entrance: 1, doors, returns }
}
