//! The body for aarch64.

use super::{CELL, DIRECT, EXIT, LABEL, Layout, Step, WORD};
use dynasmrt::{DynasmApi, DynasmLabelApi, VecAssembler, dynasm};

/// The alignments and the return column, then: the frame begins 16 bytes past `x29`, with `x30` and `x29`.
pub(super) const UNWIND_RULES: &[u8] = &[4, 0x78, 30, 0x0c, 29, 16, 0x9e, 1, 0x9d, 2];

pub(super) fn assemble() -> Layout {
    let [label, word, direct, cell, exit] = [LABEL, WORD, DIRECT, CELL, EXIT].map(|it| it as u32);
    let step = size_of::<Step>() as u32;
    let mut code = VecAssembler::<dynasmrt::aarch64::Aarch64Relocation>::new(0);
    let (mut doors, mut returns) = (Vec::new(), Vec::new());
    dynasm!(code; .arch aarch64
        ; ->start:
        ; nop
        ; stp x29, x30, [sp, -16]!
        ; mov x29, sp
        ; ldr x9, [x0, 8]
        ; stp x0, x9, [sp, -16]!
        ; adr x11, ->start
        ; ldr x9, [x11, label]
        ; str x9, [x0, 24]
        ; ldr x9, [x11, word]
        ; str x9, [x0, 32]
        ; add x9, x11, exit
        ; ldr x10, [x0, 16]
        ; cmp x10, 0
        ; csel x10, x9, x10, eq
        ; ldr x9, [x0]
        ; add x9, x9, x11
        ; add x0, x0, step
        ; mov x1, x29
        ; br x9
    );
    for door in 0..6 {
        doors.push(code.offset().0);
        match door {
            0 | 1 => dynasm!(code; .arch aarch64; bl ->start),
            2 => dynasm!(code; .arch aarch64; ldr x9, [x11, direct]; blr x9),
            3 => dynasm!(code; .arch aarch64; ldr x9, [x11, cell]; ldar x9, [x9]; blr x9),
            _ => dynasm!(code; .arch aarch64; adr x2, >back; blr x10; back:),
        }
        returns.push(code.offset().0);
        dynasm!(code; .arch aarch64; b ->end);
    }
    doors.push(code.offset().0);
    dynasm!(code; .arch aarch64
        ; ->end:
        ; ldp x11, x9, [sp], 16
        ; str x9, [x11, 8]
        ; movz x9, 1
        ; str x9, [x11, 40]
        ; ldp x29, x30, [sp], 16
        ; ret
    );
    Layout { code: code.finalize().unwrap(), second_entrance: 4, doors, returns }
}
