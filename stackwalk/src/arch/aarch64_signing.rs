//! Reading from machine code whether it signs its return address.
//!
//! A signature has 7 bits or fewer, and zero is as likely as any other. So a saved word can show that it is signed, but
//! never that it is not. Only the code that saved it can.

use std::arch::asm;

/// Whether this processor signs at all.
#[inline(always)]
pub(crate) fn is_possible() -> bool {
    std::arch::is_aarch64_feature_detected!("paca")
}

/// The caller's frame record, if it keeps one.
#[inline(always)]
pub(crate) fn frame_pointer() -> usize {
    let fp;
    // SAFETY: it only copies a register. Giving up the link register makes the caller save it first.
    unsafe { asm!("mov {}, x29", out(reg) fp, out("lr") _, options(nomem, preserves_flags)) };
    fp
}

/// Whether `code` signs or authenticates anything. A constant among the instructions may be taken for one.
pub(crate) fn is_used_in(code: &[u8]) -> bool {
    code.as_chunks().0.iter().any(|&bytes| handles_a_signature(u32::from_le_bytes(bytes)))
}

fn handles_a_signature(instruction: u32) -> bool {
    // The hints, such as `paciasp` and `autib1716`; the forms that name registers; and `autiasppc` with its twin.
    matches!(instruction & !0xe0, 0xd503_231f | 0xd503_211f)
        || instruction >> 16 == 0xdac1
        || instruction & 0xffc0_001f == 0xf380_001f
}

/// Whether the function that goes on at `pc` is sure to return through its saved link register as it finds it.
///
/// It follows one path, which must reload that register and then leave. A function that signs authenticates on each
/// such path. Whatever else it meets gives `false`.
pub(crate) fn returns_unchecked(
    mut pc: usize,
    mut fetch: impl FnMut(usize) -> Option<u32>,
) -> bool {
    const LONGEST_PATH: usize = 256;
    const RET: u32 = 0xd65f_03c0;
    const BR: u32 = 0xd61f_0000;
    const BLR: u32 = 0xd63f_0000;

    let (mut has_link, mut has_record) = (false, false);
    for _ in 0..LONGEST_PATH {
        let Some(instruction) = fetch(pc).filter(|&it| !handles_a_signature(it)) else {
            return false;
        };
        let (first, second, is_load) =
            (instruction & 31, instruction >> 10 & 31, instruction >> 22 & 1 == 1);
        let without_register = instruction & !(31 << 5);
        let mut step = 4;
        match instruction >> 24 {
            // A pair or a single register, of 64 bits. A store begins another function: a call has not returned.
            0xa8 | 0xa9 if first == 30 || second == 30 => match is_load {
                true => (has_link, has_record) = (true, (first, second) == (29, 30)),
                false => return false,
            },
            0xf8 | 0xf9 if first == 30 && !is_load => return false,
            0xf8 | 0xf9 if first == 30 => has_link = true,
            // `b`.
            0x14..=0x17 => step = ((instruction << 6).cast_signed() >> 4) as isize,
            _ if instruction == RET => return has_link,
            // Before that reload it is a jump within the function, and not a tail call.
            _ if without_register == BR => return has_record,
            _ if without_register == BLR => {}
            // `udf`, a trap, or a branch that authenticates.
            0x00 | 0xd4 | 0x55 | 0xd6 | 0xd7 => return false,
            _ => {}
        }
        pc = pc.wrapping_add_signed(step);
    }
    false
}
