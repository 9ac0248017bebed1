//! Checks a section as a compiler wrote it, and rewrites its addresses as absolute words.

use super::reader::{Address, CUT_SHORT, FORMAT, INDIRECT, Reader, Result};
use super::{ADVANCE_LOC4, LENGTH, REMEMBER_STATE, RESTORE_STATE, SET_LOC};
use std::ops::Range;

/// The encoding of an absolute word, and that of no address at all.
const WORD: u8 = 0;
const OMITTED: u8 = 0xff;

/// The functions that a section describes.
pub(crate) struct Section<'a>(Vec<Function<'a>>);

struct Common<'a> {
    /// From the id to the return column: the part that has no address in it.
    head: &'a [u8],
    /// Those of the augmentation string that follow its `z`, if it has one.
    letters: Option<&'a [u8]>,
    /// The bytes of code that an instruction advances by.
    unit: usize,
    personality: Address,
    encodings: Encodings,
    instructions: Reader<'a>,
}

#[derive(Clone, Copy)]
struct Encodings {
    code: u8,
    personality: u8,
    landing_pads: u8,
}

struct Function<'a> {
    common: Common<'a>,
    start: Address,
    len: usize,
    /// The language-specific data area, which only the personality reads.
    landing_pads: Address,
    /// Whether the length of its augmentation takes more than the one byte that [`super::descriptions`] reads.
    has_padded_length: bool,
    instructions: Reader<'a>,
}

impl<'a> Section<'a> {
    pub(crate) fn read(section: &'a [u8]) -> Result<Self> {
        match &section[super::without_end(section).len()..] {
            [] | [0, 0, 0, 0, ..] => {}
            [0xff, 0xff, 0xff, 0xff, ..] => return Err("its .eh_frame is in the 64-bit format"),
            _ => return Err(CUT_SHORT),
        }
        let mut functions = Vec::new();
        for (at, rest) in super::entries(section) {
            let mut entry = Reader { rest, offset: at + LENGTH };
            if let back @ 1.. = entry.unsigned(4)? {
                let common = (at + LENGTH).checked_sub(back).and_then(|at| {
                    Some(Reader { rest: super::entry_at(section, at)?, offset: at + LENGTH })
                });
                let common = common.filter(|it| it.rest.starts_with(&[0; 4]));
                let common = common.ok_or("a description in its .eh_frame has no common entry")?;
                functions.push(Function::read(Common::read(common)?, entry)?);
            }
        }
        functions.retain(|function| function.len > 0);
        Ok(Self(functions))
    }

    /// Gives what it says of `code` with absolute addresses, or `None` if it will do as it is. It was linked to lie at the
    /// first of `places` from which it describes that code.
    pub(crate) fn absolute(
        mut self,
        code: &Range<usize>,
        mut places: impl Iterator<Item = usize>,
    ) -> Result<Option<Vec<u8>>> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let mut is_unchanged = self
            .0
            .iter()
            .all(|it| it.common.encodings.are_absolute_words() && !it.has_padded_length);
        let is_ours = |it: &Function<'_>, place| code.contains(&it.start.resolve(place));
        let fits = |&place: &usize| self.0.iter().any(|it| is_ours(it, place));
        let place = match self.0.iter().any(|it| it.common.encodings.are_relative()) {
            true => places.find(fits).ok_or(
                "its .eh_frame is pc-relative, and does not describe it from where that lies",
            ),
            false => Some(0).filter(fits).ok_or("its .eh_frame describes only other code"),
        }?;
        self.0.retain(|it| is_ours(it, place));
        self.0.sort_by_key(|it| it.start.resolve(place));

        let (mut section, mut end) = (Vec::new(), code.start);
        for function in &self.0 {
            let start = function.start.resolve(place);
            if start < end || function.len > code.end - start {
                return Err("the functions of its .eh_frame overlap, or run past its end");
            }
            end = start + function.len;
            is_unchanged &= !function.write(place, start..end, &mut section)?;
        }
        section.extend([0; LENGTH]);
        Ok((!is_unchanged).then_some(section))
    }
}

impl Encodings {
    fn in_use(self) -> impl Iterator<Item = u8> {
        [self.code, self.personality, self.landing_pads].into_iter().filter(|&it| it != OMITTED)
    }

    fn are_relative(self) -> bool {
        self.in_use().any(|it| it & !(INDIRECT | FORMAT) != 0)
    }

    fn are_absolute_words(self) -> bool {
        self.in_use().all(|it| it & !INDIRECT == WORD)
    }
}

impl<'a> Common<'a> {
    fn read(start: Reader<'a>) -> Result<Self> {
        const UNKNOWN: &str = "its .eh_frame has an unknown augmentation";
        let mut entry = start;
        let (_id, version, string) = (entry.take(4)?, entry.byte()?, entry.string()?);
        let (unit, _data_unit) = (entry.leb128()?, entry.leb128()?);
        let _return_column = match version {
            1 => entry.unsigned(1)?,
            3 => entry.leb128()?,
            _ => return Err("its .eh_frame is of neither version 1 nor version 3"),
        };
        let (head, letters) = (start.up_to(entry), string.strip_prefix(b"z"));
        let mut encodings = Encodings { code: WORD, personality: OMITTED, landing_pads: OMITTED };
        let mut personality = Address::default();
        if let Some(letters) = letters {
            let mut data = entry.block()?;
            for (index, letter) in letters.iter().enumerate() {
                match letter {
                    _ if letters[..index].contains(letter) => return Err(UNKNOWN),
                    b'R' => encodings.code = data.byte()?,
                    b'L' => encodings.landing_pads = data.byte()?,
                    b'P' => {
                        encodings.personality = data.byte()?;
                        personality = data.address(encodings.personality)?;
                    }
                    // A signal's frame, and Arm's second signing key and tagged stack.
                    b'S' | b'B' | b'G' => {}
                    _ => return Err(UNKNOWN),
                }
            }
        } else if !string.is_empty() {
            return Err(UNKNOWN);
        }
        if encodings.code & INDIRECT != 0 {
            return Err("its .eh_frame gives the addresses of functions indirectly");
        }
        Ok(Self { head, letters, unit, personality, encodings, instructions: entry })
    }

    fn units_between(&self, from: usize, to: usize) -> Result<u32> {
        let bytes = to.checked_sub(from).and_then(|it| u32::try_from(it).ok());
        let bytes = bytes.ok_or("the rows of its .eh_frame are out of order")? as usize;
        let units = bytes.checked_div(self.unit).filter(|units| units * self.unit == bytes);
        units
            .map(|it| it as u32)
            .ok_or("a row of its .eh_frame is not at a multiple of its code alignment")
    }

    /// An indirect address stays so, and only the unwinder follows it.
    fn augmentation(&self, place: usize) -> Vec<u8> {
        let mut data = Vec::new();
        for letter in self.letters.unwrap_or_default() {
            match letter {
                b'R' => data.push(WORD),
                b'L' if self.encodings.landing_pads == OMITTED => data.push(OMITTED),
                b'L' => data.push(self.encodings.landing_pads & INDIRECT),
                b'P' => {
                    data.push(self.encodings.personality & INDIRECT);
                    data.extend(self.personality.resolve(place).to_ne_bytes());
                }
                _ => {}
            }
        }
        self.with_length(&data)
    }

    fn with_length(&self, augmentation: &[u8]) -> Vec<u8> {
        self.letters.map_or(Vec::new(), |_| [&[augmentation.len() as u8], augmentation].concat())
    }
}

impl<'a> Function<'a> {
    fn read(common: Common<'a>, mut entry: Reader<'a>) -> Result<Self> {
        let Encodings { code, landing_pads, .. } = common.encodings;
        let (start, len) = (entry.address(code)?, entry.number(code)?);
        let length_at = entry.offset;
        let mut data = if common.letters.is_some() { entry.block() } else { entry.take(0) }?;
        let has_padded_length = data.offset > length_at + 1;
        let landing_pads = match landing_pads {
            OMITTED => Address::default(),
            encoding => data.address(encoding)?,
        };
        if !data.rest.is_empty() {
            return Err("a description in its .eh_frame has data that nothing explains");
        }
        Ok(Self { common, start, len, landing_pads, has_padded_length, instructions: entry })
    }

    /// Says whether it has replaced a `SET_LOC`, whose address LLVM's unwinder takes for an offset.
    fn write(&self, place: usize, code: Range<usize>, section: &mut Vec<u8>) -> Result<bool> {
        let Self { common, .. } = self;
        let (mut common_entry, mut instructions) =
            ([common.head, &common.augmentation(place)].concat(), Vec::new());
        let (mut remembered, mut here, mut has_set_loc) = (0_usize, code.start, false);
        for (mut from, to) in
            [(common.instructions, &mut common_entry), (self.instructions, &mut instructions)]
        {
            while let (start, Ok(opcode)) = (from, from.byte()) {
                match opcode {
                    SET_LOC => {
                        let address = from.address(common.encodings.code)?.resolve(place);
                        to.push(ADVANCE_LOC4);
                        to.extend(common.units_between(here, address)?.to_ne_bytes());
                        (here, has_set_loc) = (address, true);
                        continue;
                    }
                    REMEMBER_STATE => remembered += 1,
                    RESTORE_STATE if remembered == 0 => {
                        return Err("its .eh_frame restores a state that it has not remembered");
                    }
                    RESTORE_STATE => remembered -= 1,
                    _ => {
                        let units = from.operands(opcode)?.unwrap_or(0);
                        here = here.saturating_add(units.saturating_mul(common.unit));
                    }
                }
                to.extend(start.up_to(from));
            }
        }
        let augmentation = match common.encodings.landing_pads {
            OMITTED => common.with_length(&[]),
            _ => common.with_length(&self.landing_pads.resolve(place).to_ne_bytes()),
        };
        super::push_description(section, &common_entry, code, [&augmentation, &instructions]);
        Ok(has_set_loc)
    }
}
