//! The numbers, addresses and instructions that an entry is made of.

pub(crate) const SET_LOC: u8 = 0x01;
pub(crate) const ADVANCE_LOC4: u8 = 0x04;
pub(crate) const REMEMBER_STATE: u8 = 0x0a;
pub(crate) const RESTORE_STATE: u8 = 0x0b;

/// The parts of a `DW_EH_PE` byte, which says how an address is encoded.
pub(super) const FORMAT: u8 = 0x0f;
pub(super) const INDIRECT: u8 = 0x80;
const BASE: u8 = 0x70;
const PC_RELATIVE: u8 = 0x10;

/// The error says what is wrong with the section.
pub(crate) type Result<T> = std::result::Result<T, &'static str>;

pub(super) const CUT_SHORT: &str = "an entry of its .eh_frame is cut short";

/// An address, which may count from the start of its section.
#[derive(Clone, Copy, Default)]
pub(super) struct Address {
    value: usize,
    is_relative: bool,
}

impl Address {
    /// For a section that lies at `place`.
    pub(super) fn resolve(self, place: usize) -> usize {
        if self.is_relative { place.wrapping_add(self.value) } else { self.value }
    }
}

/// Some bytes of a section.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    pub(crate) rest: &'a [u8],
    /// Where they begin in it.
    pub(crate) offset: usize,
}

impl<'a> Reader<'a> {
    pub(super) fn take(&mut self, len: usize) -> Result<Self> {
        let (rest, offset) = (self.rest.split_off(..len).ok_or(CUT_SHORT)?, self.offset);
        self.offset += len;
        Ok(Self { rest, offset })
    }

    /// What has been read between this and `later`.
    pub(crate) fn up_to(self, later: Self) -> &'a [u8] {
        &self.rest[..later.offset - self.offset]
    }

    pub(crate) fn byte(&mut self) -> Result<u8> {
        Ok(self.take(1)?.rest[0])
    }

    pub(super) fn unsigned(&mut self, len: usize) -> Result<usize> {
        Ok(self.take(len)?.rest.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
    }

    pub(crate) fn leb128(&mut self) -> Result<usize> {
        let last = self.rest.iter().position(|&byte| byte < 0x80).ok_or(CUT_SHORT)?;
        let digits = self.take(last + 1)?.rest.iter().rev();
        Ok(digits.fold(0, |value, &byte| value << 7 | usize::from(byte & 0x7f)))
    }

    /// Bytes that follow their own length.
    pub(super) fn block(&mut self) -> Result<Self> {
        let len = self.leb128()?;
        self.take(len)
    }

    /// Without its terminating zero.
    pub(crate) fn string(&mut self) -> Result<&'a [u8]> {
        let len = self.rest.iter().position(|&byte| byte == 0).ok_or(CUT_SHORT)?;
        Ok(&self.take(len + 1)?.rest[..len])
    }

    pub(super) fn number(&mut self, encoding: u8) -> Result<usize> {
        const SIGNED: u8 = 0x08;
        let start = self.offset;
        let (value, bits_per_byte) = match encoding & FORMAT & !SIGNED {
            0 | 4 => (self.unsigned(8)?, 8),
            1 => (self.leb128()?, 7),
            2 => (self.unsigned(2)?, 8),
            3 => (self.unsigned(4)?, 8),
            _ => return Err("its .eh_frame has an address in an unknown format"),
        };
        let unused = 64_usize.saturating_sub((self.offset - start) * bits_per_byte);
        let signed = ((value << unused).cast_signed() >> unused).cast_unsigned();
        Ok(if encoding & SIGNED == 0 { value } else { signed })
    }

    /// Zero stands for no address, whatever it would count from.
    pub(super) fn address(&mut self, encoding: u8) -> Result<Address> {
        let (field, value) = (self.offset, self.number(encoding)?);
        match encoding & BASE {
            PC_RELATIVE if value != 0 => {
                Ok(Address { value: value.wrapping_add(field), is_relative: true })
            }
            0 | PC_RELATIVE => Ok(Address { value, is_relative: false }),
            _ => Err("its .eh_frame has an address that is neither absolute nor pc-relative"),
        }
    }

    /// Reads the operands of any instruction but `SET_LOC`, and gives how many units of code it moves on by. The table is
    /// that of DWARF 5, section 7.24, with GNU's and Arm's additions.
    pub(crate) fn operands(&mut self, opcode: u8) -> Result<Option<usize>> {
        let (numbers, ends_in_a_block) = match opcode {
            0x02..=ADVANCE_LOC4 => return self.unsigned(1 << (opcode - 2)).map(Some),
            0x40..0x80 => return Ok(Some(usize::from(opcode & 0x3f))),
            0x00 | REMEMBER_STATE | RESTORE_STATE | 0x2d | 0xc0.. => (0, false),
            0x06..=0x08 | 0x0d | 0x0e | 0x13 | 0x2e | 0x80..0xc0 => (1, false),
            0x05 | 0x09 | 0x0c | 0x11 | 0x12 | 0x14 | 0x15 | 0x2f => (2, false),
            0x0f => (0, true),
            0x10 | 0x16 => (1, true),
            _ => return Err("its .eh_frame has an unknown instruction"),
        };
        (0..numbers).try_for_each(|_| self.leb128().map(drop))?;
        if ends_in_a_block { self.block().map(|_| None) } else { Ok(None) }
    }
}
