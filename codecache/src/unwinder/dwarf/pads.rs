//! Unwind information for pads: that of the body, with each row moved to the pads of the calls that it covers.

use super::section::{self, Description, SET_LOC};
use crate::arch::PAD_LEN;
use crate::body::Location;
use crate::symbol::Symbol;

const ADVANCE_LOC4: u8 = 0x04;

/// How to unwind through the pads of one body. They lead to no landing pad of its own, since those are code that must
/// not run.
pub(crate) struct PadRules<'a> {
    eh_frame: &'a [u8],
    body: Location,
    calls: &'a [usize],
}

impl<'a> PadRules<'a> {
    /// `calls` has the last byte of each call, in order. Whatever must lie beside the pads is appended to their code.
    ///
    /// # Safety
    /// `body` is published with `symbol`, and is not freed during the call.
    pub(crate) unsafe fn new(
        symbol: &'a Symbol,
        body: Location,
        calls: &'a [usize],
        _pads: &mut Vec<u8>,
    ) -> Self {
        Self { eh_frame: &symbol.eh_frame, body, calls }
    }

    /// Gives them to the symbol of pads that begin at `start`.
    pub(crate) fn describe(self, start: usize, symbol: &mut Symbol) {
        symbol.eh_frame = eh_frame_of_pads(self.eh_frame, self.body, self.calls, start);
    }
}

fn eh_frame_of_pads(eh_frame: &[u8], body: Location, calls: &[usize], pads: usize) -> Vec<u8> {
    let mut section = Vec::new();
    for description in section::descriptions(eh_frame, &super::extent_of(body)) {
        let [first, end] = [description.code.start, description.code.end]
            .map(|at| calls.partition_point(|&call| call < at));
        let Some(instructions) = moved(&description, &calls[first..end]).filter(|_| first < end)
        else {
            continue;
        };
        let common = section.len();
        push_entry(&mut section, &[description.common]);
        let back = (section.len() + size_of::<u32>() - common) as u32;
        let mut augmentation = description.augmentation.to_vec();
        augmentation.iter_mut().skip(1).for_each(|byte| *byte = 0);
        let (start, len) = (pads + first * PAD_LEN, (end - first) * PAD_LEN);
        let parts = [
            &back.to_ne_bytes()[..],
            &start.to_ne_bytes(),
            &len.to_ne_bytes(),
            &augmentation,
            &instructions,
        ];
        push_entry(&mut section, &parts);
    }
    if !section.is_empty() {
        section.extend([0; 4]);
    }
    section
}

/// Padded to a whole number of words with instructions that do nothing.
fn push_entry(section: &mut Vec<u8>, parts: &[&[u8]]) {
    let mut entry = parts.concat();
    entry.resize(
        (entry.len() + size_of::<u32>()).next_multiple_of(size_of::<usize>()) - size_of::<u32>(),
        0,
    );
    section.extend((entry.len() as u32).to_ne_bytes());
    section.extend(entry);
}

/// Gives `None` for instructions that cannot be read. Unwinding then stops at these pads.
fn moved(description: &Description<'_>, calls: &[usize]) -> Option<Vec<u8>> {
    // After the id, the version and the augmentation string.
    let unit = leb128(&mut description.common.get(5..)?.splitn(2, |&byte| byte == 0).nth(1)?)?;
    let (mut rest, mut moved) = (&*description.instructions, Vec::new());
    let (mut address, mut pad) = (description.code.start, 0);
    while let Some((&opcode, mut operands)) = rest.split_first() {
        let mut fixed = |len| {
            let bytes = operands.split_off(..len)?;
            Some(bytes.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
        };
        match opcode {
            SET_LOC => address = fixed(size_of::<usize>())?,
            0x02..=ADVANCE_LOC4 => address += fixed(1 << (opcode - 2))? * unit,
            0x40..0x80 => address += usize::from(opcode & 0x3f) * unit,
            _ => {
                skip_operands(opcode, &mut operands)?;
                let next = calls.partition_point(|&call| call < address);
                if next > pad {
                    moved.push(ADVANCE_LOC4);
                    moved
                        .extend((((next - pad) * PAD_LEN).checked_div(unit)? as u32).to_ne_bytes());
                    pad = next;
                }
                moved.extend(&rest[..rest.len() - operands.len()]);
            }
        }
        rest = operands;
    }
    Some(moved)
}

/// By the table of DWARF 5, section 7.24, with GNU's and Arm's additions.
fn skip_operands(opcode: u8, operands: &mut &[u8]) -> Option<()> {
    let (numbers, ends_in_a_block) = match opcode {
        0x00 | 0x0a | 0x0b | 0x2d | 0xc0.. => (0, false),
        0x06..=0x08 | 0x0d | 0x0e | 0x13 | 0x2e | 0x80..0xc0 => (1, false),
        0x05 | 0x09 | 0x0c | 0x11 | 0x12 | 0x14 | 0x15 | 0x2f => (2, false),
        0x0f => (0, true),
        0x10 | 0x16 => (1, true),
        _ => return None,
    };
    (0..numbers).try_for_each(|_| leb128(operands).map(drop))?;
    let block = if ends_in_a_block { leb128(operands)? } else { 0 };
    operands.split_off(..block).map(drop)
}

fn leb128(bytes: &mut &[u8]) -> Option<usize> {
    let number = bytes.split_off(..=bytes.iter().position(|&byte| byte < 0x80)?)?;
    Some(number.iter().rev().fold(0, |value, &byte| value << 7 | usize::from(byte & 0x7f)))
}
