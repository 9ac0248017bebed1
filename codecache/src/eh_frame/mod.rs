//! The `.eh_frame` format, by which every system but Windows unwinds.
//!
//! A compiler may encode its addresses in many ways. [`Section`] reads them all, and publishing rewrites them as
//! absolute words, which is the one form that [`descriptions`] and the tools read.

mod absolute;
mod reader;

use std::borrow::Cow;
use std::ops::Range;

pub(crate) use absolute::Section;
pub(crate) use reader::{ADVANCE_LOC4, REMEMBER_STATE, RESTORE_STATE, Reader, SET_LOC};

/// A frame description entry of a section whose addresses are absolute.
#[derive(Clone)]
pub(crate) struct Description<'a> {
    /// Where it lies in its section.
    #[allow(dead_code, reason = "only some systems' unwinders are given it")]
    pub(crate) offset: usize,
    pub(crate) code: Range<usize>,
    /// Its common entry, after the length.
    pub(crate) common: &'a [u8],
    /// With its length, if the common entry says that there is any. It leads to the landing pads.
    pub(crate) augmentation: &'a [u8],
    pub(crate) instructions: Cow<'a, [u8]>,
}

/// Those that start in `code`, in order of address.
pub(crate) fn descriptions<'a>(section: &'a [u8], code: &Range<usize>) -> Vec<Description<'a>> {
    let all = entries(section).filter_map(|(at, entry)| Description::parse(section, at, entry));
    let mut found = Vec::from_iter(all.filter(|it| code.contains(&it.code.start)));
    found.sort_by_key(|description| description.code.start);
    found
}

/// The entries of a section, without the empty one that ends it.
pub(crate) fn without_end(section: &[u8]) -> &[u8] {
    &section[..entries(section).last().map_or(0, |(at, entry)| at + LENGTH + entry.len())]
}

/// Adds an entry, padded to a whole number of words with instructions that do nothing.
pub(crate) fn push_entry(section: &mut Vec<u8>, parts: &[&[u8]]) {
    let len: usize = parts.iter().map(|part| part.len()).sum();
    let padded = (LENGTH + len).next_multiple_of(size_of::<usize>()) - LENGTH;
    section.extend((padded as u32).to_ne_bytes());
    parts.iter().for_each(|part| section.extend(*part));
    section.resize(section.len() + padded - len, 0);
}

/// Adds a description of `code`, after a common entry of its own.
pub(crate) fn push_description(
    section: &mut Vec<u8>,
    common: &[u8],
    code: Range<usize>,
    rest: [&[u8]; 2],
) {
    let common_at = section.len();
    push_entry(section, &[common]);
    let back = ((section.len() + LENGTH - common_at) as u32).to_ne_bytes();
    let [start, len] = [code.start, code.len()].map(usize::to_ne_bytes);
    push_entry(section, &[&back, &start, &len, rest[0], rest[1]]);
}

/// The size of the length that begins an entry.
const LENGTH: usize = size_of::<u32>();

/// Where each entry lies, and what follows its length.
fn entries(section: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let at = |offset| Some((offset, entry_at(section, offset)?));
    std::iter::successors(at(0), move |(offset, entry)| at(offset + LENGTH + entry.len()))
}

fn entry_at(section: &[u8], offset: usize) -> Option<&[u8]> {
    let (len, rest) = section.get(offset..)?.split_first_chunk()?;
    rest.get(..u32::from_ne_bytes(*len) as usize).filter(|entry| !entry.is_empty())
}

impl<'a> Description<'a> {
    fn parse(section: &'a [u8], offset: usize, entry: &'a [u8]) -> Option<Self> {
        let (back, rest) = entry.split_first_chunk()?;
        let back = Some(u32::from_ne_bytes(*back) as usize).filter(|&back| back != 0)?;
        let common = entry_at(section, (offset + LENGTH).checked_sub(back)?)?;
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
}
