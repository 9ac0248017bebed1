//! The heap references on one stack.

use super::copy::StackCopy;
use super::cursor::{BadLink, Cursor, Found, StackView, by_anchors};
use crate::addr::{CodeAddr, ReturnAddr, StackAddr, WORD};
use crate::id::StackId;
use crate::stack::Slot;
use std::ops::Range;
use std::sync::Arc;

/// A place in a JIT frame that holds a heap reference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MapSlot {
    /// Eight aligned bytes, at this distance from the frame pointer.
    Word(i32),
    /// Four, as for a compressed reference.
    Half(i32),
}

/// Says where the frames of some code keep their heap references. A code cache gives one.
///
/// # Safety
/// The code does what [`Walker::Precise`](crate::Walker::Precise) asks, and each slot lies in its frame.
pub unsafe trait StackMaps: Send + Sync {
    /// Where that code lies.
    fn code(&self) -> Range<CodeAddr>;

    /// The slots of a frame that will return to `frame`. It is called in the middle of safepoints and mounts, so it
    /// must not wait or panic.
    ///
    /// # Safety
    /// Such a frame lasts for as long as the result is used.
    unsafe fn slots(&self, frame: ReturnAddr) -> &[MapSlot];
}

/// One reference on a stack, or with a conservative scan one word that may be one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Root {
    value: usize,
    pub(crate) stack: StackId,
    place: Place,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Place {
    Unknown,
    Word(StackAddr),
    Half(StackAddr),
}

impl Root {
    /// What it held when its stack was read.
    #[inline]
    pub fn value(&self) -> usize {
        self.value
    }

    /// Whether it is known to be a reference, and so can be [changed](crate::roots::Scan::set).
    #[inline]
    pub fn is_precise(&self) -> bool {
        self.place != Place::Unknown
    }

    /// Whether it is precise, and its slot has room for `value`.
    #[inline]
    pub fn can_hold(&self, value: usize) -> bool {
        match self.place {
            Place::Unknown => false,
            Place::Word(_) => true,
            Place::Half(_) => u32::try_from(value).is_ok(),
        }
    }

    /// # Safety
    /// The caller owns `slot`, which has not run since this was found there, and may make that change.
    #[inline]
    pub(crate) unsafe fn write(&self, slot: &Slot, value: usize) {
        // SAFETY: the slot is ours, and the place has been read.
        unsafe {
            match self.place {
                Place::Word(addr) => StackView::of(slot).write(addr, value),
                Place::Half(addr) => {
                    let half =
                        u32::try_from(value).expect("the slot of this root has only 32 bits");
                    StackView::of(slot).write_half(addr, half);
                }
                Place::Unknown => panic!("a root that was found conservatively cannot be changed"),
            }
        }
    }
}

/// One cache's code, with its maps.
type MappedCode = (Range<CodeAddr>, Arc<dyn StackMaps>);

pub(crate) struct RootSearch {
    /// In order, and apart.
    heap: Vec<Range<usize>>,
    /// From the first of those to the last.
    hull: Range<usize>,
    /// Where the last of those that fit 32 bits ends, or zero.
    narrow_end: usize,
    needs_copy: bool,
    /// Absent in a conservative search.
    pub(super) maps: Option<Vec<MappedCode>>,
}

impl RootSearch {
    pub(crate) fn new(ranges: &[Range<usize>], maps: Option<&[Arc<dyn StackMaps>]>) -> Self {
        let mut heap = Vec::from_iter(ranges.iter().filter(|range| !range.is_empty()).cloned());
        heap.sort_unstable_by_key(|range| range.start);
        heap.dedup_by(|next, last| {
            (next.start <= last.end).then(|| last.end = last.end.max(next.end)).is_some()
        });
        let hull =
            heap.first().zip(heap.last()).map_or(0..0, |(first, last)| first.start..last.end);
        let maps = maps.map(|maps| maps.iter().map(|it| (it.code(), it.clone())).collect());
        let narrow_end = ranges.iter().map(|it| it.end).filter(|&end| end <= 1 << 32).max();
        let needs_copy = StackCopy::is_always_needed();
        Self { heap, hull, narrow_end: narrow_end.unwrap_or(0), needs_copy, maps }
    }

    #[inline]
    fn is_in_heap(&self, word: usize) -> bool {
        word.wrapping_sub(self.hull.start) < self.hull.end - self.hull.start
            && (self.heap.len() == 1
                || self.heap[self.heap.partition_point(|range| range.end <= word)].start <= word)
    }

    /// Appends the conservative roots among `words`.
    #[inline]
    pub(super) fn among(
        &self,
        stack: StackId,
        words: impl Iterator<Item = usize>,
        roots: &mut Vec<Root>,
    ) {
        let root = |value| Root { value, stack, place: Place::Unknown };
        if self.narrow_end == 0 {
            return roots.extend(words.filter(|&word| self.is_in_heap(word)).map(root));
        }
        for word in words {
            let halves = [word >> 32, word as u32 as usize].into_iter();
            let halves = halves.filter(|&half| half != word && half < self.narrow_end);
            roots.extend(halves.chain([word]).filter(|&it| self.is_in_heap(it)).map(root));
        }
    }

    /// # Safety
    /// The caller owns `slot`, whose `sp` and anchors describe the stack as it is.
    pub(super) unsafe fn collect(&self, slot: &Slot, roots: &mut Vec<Root>) {
        // SAFETY: the slot is ours.
        let (view, stack) = (unsafe { StackView::of(slot) }, slot.own_word().id());
        if let Some(all) = self.maps.as_deref() {
            let before = roots.len();
            let mut precise = Precise { search: self, view, stack, anchor: slot.anchor(), roots };
            let follow = || match all {
                [] => precise.follow(&(CodeAddr(0)..CodeAddr(0)), None, true),
                _ => (all.iter().enumerate()).try_for_each(|(index, (code, maps))| {
                    precise.follow(code, Some(&**maps), index == 0)
                }),
            };
            // SAFETY: the slot is ours.
            if unsafe { by_anchors(slot, follow) } {
                return;
            }
            roots.truncate(before);
        }
        let high = slot.bounds.get().high;
        let outcome = if self.needs_copy {
            // SAFETY: the slot is ours.
            unsafe { StackCopy::of(slot, high) }
                .map(|words| self.among(stack, words.into_iter(), roots))
        } else {
            view.words(slot.sp()..high).map(|words| {
                // SAFETY: the slot is ours.
                self.among(stack, unsafe { slot.registers() }.iter().copied(), roots);
                self.among(stack, words, roots);
            })
        };
        outcome.unwrap_or_else(|link| link.abort(slot));
    }
}

/// A precise search of one stack that is not changing.
struct Precise<'a> {
    search: &'a RootSearch,
    view: StackView,
    stack: StackId,
    anchor: StackAddr,
    roots: &'a mut Vec<Root>,
}

impl Precise<'_> {
    #[inline]
    fn follow(
        &mut self,
        code: &Range<CodeAddr>,
        maps: Option<&dyn StackMaps>,
        with_host_frames: bool,
    ) -> Result<(), BadLink> {
        // Recursion repeats one address.
        let mut last: (_, &[_]) = (ReturnAddr(0), &[]);
        for found in Cursor::new(self.view, code, self.anchor) {
            match (found?, maps) {
                (Found::Jit(frame), Some(maps)) => {
                    if last.0 != frame.pc {
                        // SAFETY: the frame is there for as long as its stack does not change.
                        last = (frame.pc, unsafe { maps.slots(frame.pc) });
                    }
                    for &slot in last.1 {
                        self.read(frame.fp, slot)?;
                    }
                }
                (Found::Roots { first, count }, _) if with_host_frames => {
                    for index in 0..count {
                        self.read(StackAddr(first.0 + index * WORD), MapSlot::Word(0))?;
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn read(&mut self, base: StackAddr, slot: MapSlot) -> Result<(), BadLink> {
        let at = |offset: i32| StackAddr(base.0.wrapping_add_signed(offset as isize));
        let (value, place) = match slot {
            MapSlot::Word(offset) => {
                (self.view.read::<1>("root", at(offset))?[0], Place::Word(at(offset)))
            }
            MapSlot::Half(offset) => {
                let upper = at(offset).0 & size_of::<u32>();
                let [word] = self.view.read("root", StackAddr(at(offset).0 - upper))?;
                ((word >> (upper * 8)) as u32 as usize, Place::Half(at(offset)))
            }
        };
        if self.search.is_in_heap(value) {
            self.roots.push(Root { value, stack: self.stack, place });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn word_is_in_the_heap_exactly_if_one_of_the_ranges_has_it() {
        let mut random = fastrand::Rng::with_seed(1);
        for count in (0..200).map(|round| round % 5) {
            let ranges = Vec::from_iter((0..count).map(|_| random.usize(..30)..random.usize(..30)));
            let search = RootSearch::new(&ranges, None);
            for word in (0..32).chain([usize::MAX]) {
                assert_eq!(
                    search.is_in_heap(word),
                    ranges.iter().any(|it| it.contains(&word)),
                    "{ranges:?}"
                );
            }
        }
    }

    #[test]
    fn root_can_hold_only_what_fits_its_slot() {
        let places = [Place::Unknown, Place::Half(StackAddr(8)), Place::Word(StackAddr(8))];
        let roots = places.map(|place| Root { value: 1, stack: StackId::from_bits(0), place });
        assert_eq!(roots.map(|it| it.can_hold(u32::MAX as usize)), [false, true, true]);
        assert_eq!(roots.map(|it| it.can_hold(1 << 32)), [false, false, true]);
    }

    #[test]
    fn each_half_of_a_word_may_be_a_compressed_reference_and_is_given_once() {
        let (search, mut roots) = (RootSearch::new(&[100..200, 300..400], None), Vec::new());
        search.among(
            StackId::from_bits(0),
            [150 << 32 | 160, 170, 400 << 32].into_iter(),
            &mut roots,
        );
        assert_eq!(Vec::from_iter(roots.iter().map(Root::value)), [150, 160, 170]);
    }

    #[cfg(not(loom))]
    #[test]
    fn stack_map_can_name_either_half_of_a_word() {
        let (memory, mut roots) = (crate::stack::pretend::Pretend::new(4), Vec::new());
        memory.write(1, &[150 << 32 | 160]);
        let search = &RootSearch::new(&[100..200, 300..400], None);
        // SAFETY: the slot is ours.
        let (view, stack) = (unsafe { StackView::of(&memory.slot) }, StackId::from_bits(0));
        let mut precise = Precise { search, view, stack, anchor: StackAddr(0), roots: &mut roots };
        [-8, -4]
            .into_iter()
            .for_each(|offset| precise.read(memory.at(2), MapSlot::Half(offset)).unwrap());
        assert_eq!(Vec::from_iter(roots.iter().map(Root::value)), [160, 150]);
    }
}
