//! A section for libgcc that covers a fixed range of code, and is changed while it is registered.
//!
//! libgcc sorts pointers to a section's descriptions once. Each lookup is then a binary search that
//! reads their ranges afresh. A window has 2ⁿ − 1 descriptions, so the search is a perfect tree:
//!
//! ```text
//!                 guide 2                 a guide covers nothing: its address only steers
//!        guide 1           guide 3
//!    leaf 0   leaf 1   leaf 2   leaf 3    one for each granule
//! ```
//!
//! 1. A body owns the leaves of its granules, and the guides between them. It moves those guides to
//!    where its descriptions begin, so its first description needs one leaf however long it is.
//! 2. A guide is moved by one store, and never out of its owner's granules. So it steers a lookup for
//!    any other body the same way at all times, and that lookup reads no leaf but that body's.
//! 3. A leaf has no room for instructions. It refers to a common entry that holds them, in a heap that
//!    lies near enough for a 32-bit offset. libgcc runs both kinds of entry alike.

use std::collections::HashMap;
use std::mem::offset_of;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::registration::{self, BLANK_COMMON, Owner, Registration};
use crate::eh_frame::{Description, REMEMBER_STATE, RESTORE_STATE, SET_LOC};
use crate::extent::{Allocator, Extent, GRANULE};

/// A frame description with absolute addresses, and `SPARE` bytes after them.
#[repr(C)]
struct Frame<const SPARE: usize> {
    len: u32,
    /// From this field back to the common entry.
    back: u32,
    start: usize,
    code_len: usize,
    /// The augmentation, and then instructions that do nothing.
    spare: [u8; SPARE],
}

type Leaf = Frame<16>;
type Guide = Frame<0>;

/// The first pair's guide is not registered.
#[repr(C)]
struct Pair {
    guide: Guide,
    leaf: Leaf,
}

impl<const SPARE: usize> Frame<SPARE> {
    /// For the place `at`, and the common entry at `common`. Both are offsets in the section.
    fn new(at: usize, common: usize, code: Range<usize>, spare: [u8; SPARE]) -> Self {
        let len = (size_of::<Self>() - size_of::<u32>()) as u32;
        let back = (at + offset_of!(Self, back) - common) as u32;
        Self { len, back, start: code.start, code_len: code.len(), spare }
    }
}

/// The heap, whose first entry is blank; then the pairs; then the zero that ends a section.
struct Section {
    words: NonNull<[u64]>,
    heap_len: usize,
    code: Range<usize>,
}

// SAFETY: it owns its words. Only `Window` writes them, through `&mut self`, until the withdrawal.
unsafe impl Send for Section {}
// SAFETY: as for `Send`.
unsafe impl Sync for Section {}

impl Section {
    fn new(code: Range<usize>) -> Self {
        // Only address space, until it is written.
        let heap_len = 4 * code.len() + (1 << 20);
        let len = heap_len + code.len() / GRANULE * size_of::<Pair>() + size_of::<u64>();
        let words = Box::leak(vec![0_u64; len / size_of::<u64>()].into_boxed_slice()).into();
        let section = Self { words, heap_len, code };
        section.write(0, &BLANK_COMMON);
        section.reset();
        section
    }

    fn at<T>(&self, offset: usize) -> *mut T {
        assert!(offset + size_of::<T>() <= self.words.len() * size_of::<u64>());
        self.words.cast::<T>().as_ptr().wrapping_byte_add(offset)
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.heap_len);
        // SAFETY: the target is in the heap, and no leaf refers to it yet.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.at(offset), bytes.len()) };
    }

    fn guide_offset(&self, granule: usize) -> usize {
        self.heap_len + (granule - self.code.start) / GRANULE * size_of::<Pair>()
    }

    fn leaf_offset(&self, granule: usize) -> usize {
        self.guide_offset(granule) + offset_of!(Pair, leaf)
    }

    fn set_leaf(&self, granule: usize, common: usize, code: Range<usize>, spare: [u8; 16]) {
        let at = self.leaf_offset(granule);
        // SAFETY: it is in bounds and aligned, and no lookup for running code reads it (rule 2).
        unsafe { self.at::<Leaf>(at).write(Leaf::new(at, common, code, spare)) };
    }

    /// A blank leaf sorts between its neighbouring guides.
    fn clear_leaf(&self, granule: usize) {
        let start = granule + usize::from(granule != self.code.start);
        self.set_leaf(granule, 0, start..start, [0; _]);
    }

    fn move_guide(&self, granule: usize, to: usize) {
        let start = self.at(self.guide_offset(granule) + offset_of!(Guide, start));
        // SAFETY: it is in bounds and aligned, and is written only atomically while it may be read.
        let start = unsafe { AtomicUsize::from_ptr(start) };
        // Relaxed: others may see either value (rule 2), and publishing the body releases this one.
        start.store(to, Relaxed);
    }

    fn last_granule(&self) -> usize {
        self.code.end - GRANULE
    }

    /// Makes it describe nothing but its last byte. libgcc's tree takes the range of a section from
    /// its descriptions, both to add it and to remove it.
    fn reset(&self) {
        for granule in self.code.clone().step_by(GRANULE) {
            let at = self.guide_offset(granule);
            // SAFETY: it is in bounds and aligned, and no code in the window runs now.
            unsafe { self.at::<Guide>(at).write(Guide::new(at, 0, granule..granule, [])) };
            self.clear_leaf(granule);
        }
        self.set_leaf(self.last_granule(), 0, self.code.end - 1..self.code.end, [0; _]);
    }
}

impl Owner for Section {
    fn withdrawing(&self) {
        self.reset();
    }
}

impl Drop for Section {
    fn drop(&mut self) {
        // SAFETY: `new` leaked this box, and a registration keeps its owner until it is withdrawn.
        drop(unsafe { Box::from_raw(self.words.as_ptr()) });
    }
}

pub(super) struct Window {
    _registration: Registration,
    section: Arc<Section>,
    heap: Allocator,
    /// The common entry of each leaf that is in use, by its granule.
    commons: HashMap<usize, Extent>,
    is_found: bool,
}

impl Window {
    pub(super) const SMALLEST: usize = 2 * GRANULE;

    /// `code` is a power of two long, and holds no described body yet.
    pub(super) fn new(code: Range<usize>) -> Self {
        let section = Arc::new(Section::new(code.clone()));
        let leaf = |granule| section.at::<u8>(section.leaf_offset(granule)).cast_const();
        // SAFETY: `Section::new` made a valid section for `code`, and it is the owner.
        let registration =
            unsafe { Registration::new(code.clone(), leaf(code.start), section.clone()) };
        // This also has libgcc sort the descriptions, while they are in order.
        let is_found = registration::find(code.end - 1) == leaf(section.last_granule());
        if !is_found {
            registration::find(code.start);
        }
        section.clear_leaf(section.last_granule());
        let heap = Allocator::new(Extent { offset: GRANULE, size: section.heap_len - GRANULE });
        Self { _registration: registration, section, heap, commons: HashMap::new(), is_found }
    }

    pub(super) fn code(&self) -> Range<usize> {
        self.section.code.clone()
    }

    /// Whether the unwinder comes to this window for all of its range.
    pub(super) fn is_found(&self) -> bool {
        self.is_found
    }

    /// `part` is the granules that a new body has in this window.
    pub(super) fn describe(
        &mut self,
        part: Range<usize>,
        descriptions: &[Description<'_>],
    ) -> Result<(), &'static str> {
        let overlaps = |it: &&Description<'_>| it.code.start < part.end && part.start < it.code.end;
        let mut here: Vec<_> = descriptions.iter().filter(overlaps).cloned().collect();
        let mut excess = here.len().saturating_sub(part.len() / GRANULE);
        here.dedup_by(|next, kept| {
            let is_absorbed = excess > 0 && absorb(kept, next);
            excess -= usize::from(is_absorbed);
            is_absorbed
        });
        if excess > 0 {
            return Err("its unlike frame descriptions are closer together than 32 bytes");
        }
        for (index, granule) in part.clone().step_by(GRANULE).enumerate() {
            let description = here.get(index);
            if index > 0 {
                let start = description.map_or(part.end, |it| it.code.start.max(part.start));
                self.section.move_guide(granule, start);
            }
            description.map_or(Ok(()), |it| self.fill_leaf(granule, it))?;
        }
        Ok(())
    }

    fn fill_leaf(&mut self, granule: usize, with: &Description<'_>) -> Result<(), &'static str> {
        let mut spare = [0; _];
        let augmentation = spare.get_mut(..with.augmentation.len());
        augmentation.ok_or("its augmentation is unknown")?.copy_from_slice(with.augmentation);
        let len = (with.common.len() + with.instructions.len()) as u32;
        let common = [&len.to_ne_bytes(), with.common, &with.instructions].concat();
        let place = self.heap.allocate(common.len().next_multiple_of(GRANULE), GRANULE);
        let place = place.ok_or("the unwind information is over four times as long as the code")?;
        self.section.write(place.offset, &common);
        self.section.set_leaf(granule, place.offset, with.code.clone(), spare);
        self.commons.insert(granule, place);
        Ok(())
    }

    /// `part` is the granules that a body which nothing runs has in this window.
    pub(super) fn forget(&mut self, part: Range<usize>) {
        for granule in part.clone().step_by(GRANULE) {
            if granule != part.start {
                self.section.move_guide(granule, granule);
            }
            if let Some(place) = self.commons.remove(&granule) {
                self.section.clear_leaf(granule);
                self.heap.free(place);
            }
        }
    }
}

/// Makes `kept` describe the code of `next` too, unless they differ in more than instructions.
fn absorb(kept: &mut Description<'_>, next: &Description<'_>) -> bool {
    let has_landing_pads = |data: &[u8]| data.iter().skip(1).any(|&byte| byte != 0);
    if kept.common != next.common
        || [kept.augmentation, next.augmentation].into_iter().any(has_landing_pads)
    {
        return false;
    }
    let (ours, theirs) = (&*kept.instructions, &*next.instructions);
    let start = next.code.start.to_ne_bytes();
    let joined = [&[REMEMBER_STATE], ours, &[SET_LOC], &start, &[RESTORE_STATE], theirs];
    (kept.instructions, kept.code.end) = (joined.concat().into(), next.code.end);
    true
}
