//! Sections in each encoding that a compiler may choose, with a few bytes damaged. Random bytes alone would all be
//! refused at their first length.

use crate::eh_frame::{IN_BODY, LINKED_AT, check};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

const PC_RELATIVE: u8 = 0x10;
const SET_LOC: u8 = 0x01;

#[derive(Clone, Debug)]
enum Instruction {
    Plain(&'static [u8]),
    /// To that many bytes past the last one, or the function's start.
    SetLoc(usize),
}

#[derive(Clone, Debug)]
struct Function {
    gap: usize,
    len: usize,
    /// Whether the length of its augmentation has a needless second byte.
    is_padded: bool,
    instructions: Vec<Instruction>,
}

/// Inputs for [`check`].
pub(crate) fn damaged() -> impl Strategy<Value = Vec<u8>> {
    const PLAIN: [&[u8]; 10] = [
        &[0x41],
        &[0x02, 3],
        &[0x03, 2, 0],
        &[0x0e, 16],
        &[0x0c, 6, 0x90, 1],
        &[0x86, 2],
        &[0xc6],
        &[0x0a],
        &[0x0a, 0x0e, 32, 0x44, 0x0b],
        &[0x10, 3, 2, 0x77, 8],
    ];
    let instruction = prop_oneof![
        8 => select(&PLAIN[..]).prop_map(Instruction::Plain),
        1 => (0..24_usize).prop_map(Instruction::SetLoc),
    ];
    let function =
        (0..10_usize, 0..100_usize, proptest::bool::weighted(0.1), vec(instruction, 0..6))
            .prop_map(|(gap, len, is_padded, instructions)| Function {
                gap: 4 * gap,
                len,
                is_padded,
                instructions,
            });
    let letters = select(&["", "zR", "zR", "zPLR", "zRS", "zLR"][..]);
    let encoding = select(&[0x00, 0x00, 0x04, 0x0c, 0x10, 0x1a, 0x1b, 0x1c][..]);
    let intact = (letters, encoding, select(&[1, 4][..]), vec(function, 1..5)).prop_map(
        |(letters, encoding, unit, functions)| section(letters, encoding, unit, &functions),
    );
    let damage = vec((any::<Index>(), prop_oneof![0..24_u8, any::<u8>()]), 0..3);
    (100..=u8::MAX, intact, damage).prop_map(|(len, mut section, damage)| {
        damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut section) = byte);
        [vec![len], section].concat()
    })
}

fn section(letters: &str, encoding: u8, unit: u8, functions: &[Function]) -> Vec<u8> {
    let mut writer =
        Writer { bytes: Vec::new(), encoding: if letters.is_empty() { 0 } else { encoding } };
    writer.entry(|it| {
        it.bytes.extend([&[0, 0, 0, 0, 1], letters.as_bytes(), &[0, unit, 0x78, 16]].concat());
        if !letters.is_empty() {
            let count = letters.matches(['P', 'L', 'R']).count()
                + letters.matches('P').count() * it.width();
            it.bytes.push(count as u8);
            for letter in letters.matches(['P', 'L', 'R']) {
                it.bytes.push(encoding);
                (letter == "P").then(|| it.address(0));
            }
        }
        it.bytes.extend([0x0c, 7, 8, 0x90, 1]);
    });
    let mut start = 0;
    for function in functions {
        start += function.gap;
        writer.entry(|it| {
            it.bytes.extend((it.bytes.len() as u32).to_le_bytes());
            it.address(start);
            it.number(function.len);
            if !letters.is_empty() {
                let len = if letters.contains('L') { it.width() as u8 } else { 0 };
                it.bytes.extend(if function.is_padded { vec![len | 0x80, 0] } else { vec![len] });
                (len > 0).then(|| it.address(start));
            }
            let mut here = start;
            for instruction in &function.instructions {
                match *instruction {
                    Instruction::Plain(bytes) => it.bytes.extend(bytes),
                    Instruction::SetLoc(distance) => {
                        here += distance;
                        it.bytes.push(SET_LOC);
                        it.address(here);
                    }
                }
            }
        });
        start += function.len;
    }
    writer.bytes.extend([0; 4]);
    writer.bytes
}

struct Writer {
    bytes: Vec<u8>,
    encoding: u8,
}

impl Writer {
    fn width(&self) -> usize {
        match self.encoding & 7 {
            2 => 2,
            3 => 4,
            _ => 8,
        }
    }

    fn entry(&mut self, write: impl FnOnce(&mut Self)) {
        let start = self.bytes.len();
        self.bytes.extend([0; 4]);
        write(self);
        self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
        let len = (self.bytes.len() - start - 4) as u32;
        self.bytes[start..][..4].copy_from_slice(&len.to_le_bytes());
    }

    fn number(&mut self, value: usize) {
        self.bytes.extend(&value.to_le_bytes()[..self.width()]);
    }

    /// That of `offset` in the body.
    fn address(&mut self, offset: usize) {
        if self.encoding & PC_RELATIVE == 0 {
            self.bytes.extend([&(offset as u16).to_le_bytes()[..], &IN_BODY].concat());
        } else {
            self.number(offset.wrapping_sub(LINKED_AT + self.bytes.len()));
        }
    }
}

/// Whether a section of one function, with absolute addresses and 4 bytes to a unit of code, is taken.
fn is_taken(is_padded: bool, instructions: Vec<Instruction>) -> bool {
    let function = Function { gap: 0, len: 64, is_padded, instructions };
    check(&[vec![100], section("zR", 0, 4, &[function])].concat()) == [1, 0]
}

#[test]
fn row_that_lies_within_a_unit_of_code_is_refused() {
    let row_at = |offset| vec![Instruction::SetLoc(offset), Instruction::Plain(&[0x0e, 16])];
    assert_eq!([8, 9].map(|offset| is_taken(false, row_at(offset))), [true, false]);
}

#[test]
fn function_whose_augmentation_has_a_padded_length_is_described() {
    assert!(is_taken(true, vec![Instruction::Plain(&[0x0e, 16])]));
}
