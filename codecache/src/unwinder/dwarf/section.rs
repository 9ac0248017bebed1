//! Reads a body's `.eh_frame` section, whose addresses are absolute.

use std::borrow::Cow;
use std::ops::Range;

/// A common entry that has no rules: length, id, version, no augmentation, alignments, return column.
pub(super) const BLANK_COMMON: [u8; 16] = [12, 0, 0, 0, 0, 0, 0, 0, 1, 0, 1, 0x78, 16, 0, 0, 0];

pub(super) const SET_LOC: u8 = 0x01;
const REMEMBER_STATE: u8 = 0x0a;
const RESTORE_STATE: u8 = 0x0b;

/// A frame description entry.
#[derive(Clone)]
pub(super) struct Description<'a> {
    /// Where it lies in its section.
    pub(super) offset: usize,
    pub(super) code: Range<usize>,
    /// Its common entry, after the length.
    pub(super) common: &'a [u8],
    /// With its length, if the common entry says that there is any. It leads to the landing pads.
    pub(super) augmentation: &'a [u8],
    pub(super) instructions: Cow<'a, [u8]>,
}

/// Those that start in `extent`, in order of address.
pub(super) fn descriptions<'a>(section: &'a [u8], extent: &Range<usize>) -> Vec<Description<'a>> {
    let (mut found, mut offset) = (Vec::new(), 0);
    while let Some(entry) = entry_at(section, offset) {
        let description = Description::parse(section, offset, entry);
        found.extend(description.filter(|it| extent.contains(&it.code.start)));
        offset += size_of::<u32>() + entry.len();
    }
    found.sort_by_key(|description| description.code.start);
    found
}

/// What follows the length at `offset`, unless the section ends there.
fn entry_at(section: &[u8], offset: usize) -> Option<&[u8]> {
    let (len, rest) = section.get(offset..)?.split_first_chunk()?;
    rest.get(..u32::from_ne_bytes(*len) as usize).filter(|entry| !entry.is_empty())
}

impl<'a> Description<'a> {
    fn parse(section: &'a [u8], offset: usize, entry: &'a [u8]) -> Option<Self> {
        let (back, rest) = entry.split_first_chunk()?;
        let back = Some(u32::from_ne_bytes(*back) as usize).filter(|&back| back != 0)?;
        let common = entry_at(section, (offset + size_of::<u32>()).checked_sub(back)?)?;
        let (start, rest) = rest.split_first_chunk()?;
        let (len, rest) = rest.split_first_chunk()?;
        let start = usize::from_ne_bytes(*start);
        let code = start..start.checked_add(usize::from_ne_bytes(*len))?;
        // After the id and the version. The data is at most an address, so its length is one byte.
        let is_augmented = *common.get(5)? == b'z';
        let augmentation_len = if is_augmented { 1 + usize::from(*rest.first()?) } else { 0 };
        let (augmentation, instructions) = rest.split_at_checked(augmentation_len)?;
        let instructions = instructions.into();
        (!code.is_empty()).then_some(Self { offset, code, common, augmentation, instructions })
    }

    /// A common entry that has this description's instructions after its own.
    pub(super) fn as_common_entry(&self) -> Vec<u8> {
        let len = (self.common.len() + self.instructions.len()) as u32;
        [&len.to_ne_bytes(), self.common, &self.instructions].concat()
    }

    /// Makes this describe the code of `next` too, unless they differ in more than instructions.
    pub(super) fn absorb(&mut self, next: &Self) -> bool {
        let has_landing_pads = |it: &Self| it.augmentation.iter().skip(1).any(|&byte| byte != 0);
        if self.common != next.common || has_landing_pads(self) || has_landing_pads(next) {
            return false;
        }
        let (ours, theirs) = (&*self.instructions, &*next.instructions);
        let start = next.code.start.to_ne_bytes();
        let joined = [&[REMEMBER_STATE], ours, &[SET_LOC], &start, &[RESTORE_STATE], theirs];
        (self.instructions, self.code.end) = (joined.concat().into(), next.code.end);
        true
    }
}
