//! The one way through a stack's anchors and frame records, for walks, backtraces and samplers.
//!
//! It trusts nothing that it reads: each link is checked for bounds, alignment and progress. What to
//! do about a bad one is up to its user.

use crate::addr::{CodeAddr, ReturnAddr, StackAddr, StackBounds, WORD};
use crate::error::corrupt;
use crate::stack::{Anchor, Slot};
use crate::{arch, sys};
use std::ops::Range;

/// A stack that is not changing, addressed as at home wherever its bytes are now.
#[derive(Clone, Copy)]
pub(crate) struct StackView {
    bounds: StackBounds,
    offset: isize,
    /// Whether JIT code may have signed the return addresses in its frame records.
    pub(crate) may_sign: bool,
}

/// A link that leads where none can: what it was, and its value.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct BadLink(pub(crate) &'static str, pub(crate) StackAddr);

impl BadLink {
    /// For a stack that should have been whole.
    #[cold]
    pub(crate) fn abort(self, slot: &Slot) -> ! {
        let (Self(what, addr), StackBounds { low, high }) = (self, slot.bounds.get());
        let id = slot.own_word().id();
        corrupt(format_args!("bad {what} {addr} on {id}, which spans {low}..{high}"))
    }
}

/// Runs `follow`, which goes by the anchors of `slot`, and says whether what it has found can be trusted. That is not so
/// if the stack's thread has jumped out of their frames. On any other stack a bad link aborts.
///
/// # Safety
/// The caller owns `slot`, which is not running.
#[inline(always)]
pub(super) unsafe fn by_anchors(slot: &Slot, follow: impl FnOnce() -> Result<(), BadLink>) -> bool {
    // SAFETY: the slot is ours.
    let is_intact = || !slot.may_jump() || unsafe { slot.has_same_anchors() };
    is_intact()
        && match follow() {
            Ok(()) => is_intact(),
            Err(_) if slot.may_jump() => false,
            Err(link) => link.abort(slot),
        }
}

impl StackView {
    /// # Safety
    /// The caller owns `slot` for as long as the view is used.
    #[inline]
    pub(crate) unsafe fn of(slot: &Slot) -> Self {
        // SAFETY: registration makes the live part readable, at home or at the offset.
        let view = unsafe { Self::new(slot.bounds.get(), slot.copy_offset()) };
        Self { may_sign: slot.may_sign(), ..view }
    }

    /// # Safety
    /// For as long as the view is used, the stack's live part is readable at `offset` from its
    /// addresses. Either that is all of `bounds`, or the stack's links are whole.
    pub(crate) unsafe fn new(bounds: StackBounds, offset: isize) -> Self {
        Self { bounds, offset, may_sign: false }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn read<const N: usize>(
        self,
        what: &'static str,
        addr: StackAddr,
    ) -> Result<[usize; N], BadLink> {
        let offset = if self.bounds.holds(addr, N) {
            self.offset
        } else {
            Self::offset_of_stray(self.bounds, what, addr, N)?
        };
        // SAFETY: they lie in the bounds, of which `new` says the rest, or in a live fake frame.
        let word = |index: usize| unsafe {
            arch::read_word((addr.0 + index * WORD).wrapping_add_signed(offset))
        };
        Ok(std::array::from_fn(word))
    }

    /// A fake frame stays where it is when its stack is copied.
    #[cold]
    fn offset_of_stray(
        bounds: StackBounds,
        what: &'static str,
        addr: StackAddr,
        words: usize,
    ) -> Result<isize, BadLink> {
        sys::is_fake_local(addr, words, bounds).then_some(0).ok_or(BadLink(what, addr))
    }

    /// Every word from a stack pointer up to an address on the stack.
    pub(crate) fn words(
        self,
        part: Range<StackAddr>,
    ) -> Result<impl Iterator<Item = usize>, BadLink> {
        if !self.bounds.holds(part.start, 0) {
            return Err(BadLink("stack pointer", part.start));
        }
        let [start, end] = [part.start, part.end.min(self.bounds.high)]
            .map(|it| it.0.wrapping_add_signed(self.offset));
        // SAFETY: they lie in the bounds, and `new` says the rest.
        Ok(unsafe { sys::words_in(start..end) })
    }

    /// # Safety
    /// `addr` has been read, and the caller may change the word there.
    #[inline]
    pub(crate) unsafe fn write(self, addr: StackAddr, word: usize) {
        // SAFETY: reading it has checked the bounds and the alignment.
        unsafe { arch::write_word(self.place_of(addr), word) }
    }

    /// # Safety
    /// As for `write`, of these four bytes.
    #[inline]
    pub(crate) unsafe fn write_half(self, addr: StackAddr, half: u32) {
        // SAFETY: as in `write`.
        unsafe { arch::write_half(self.place_of(addr), half) }
    }

    #[inline]
    fn place_of(self, addr: StackAddr) -> usize {
        addr.0.wrapping_add_signed(if self.bounds.contains(addr) { self.offset } else { 0 })
    }
}

/// One frame of JIT code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct JitFrame {
    pub(crate) pc: ReturnAddr,
    pub(crate) fp: StackAddr,
    /// Where `pc` is stored, for the callee to return through. An anchor or a register may give only a copy, and
    /// then it is zero. `IS_SIGNED` is added to it: with a field of one byte, a cursor does not stay in registers.
    place: usize,
}

impl JitFrame {
    const IS_SIGNED: usize = 1;

    pub(crate) fn youngest(fp: StackAddr, word: usize) -> Self {
        let pc = arch::strip_signature(word);
        Self { pc: ReturnAddr(pc), fp, place: usize::from(pc != word) * Self::IS_SIGNED }
    }

    fn returning_through(slot: StackAddr, fp: usize, word: usize, may_be_signed: bool) -> Self {
        let frame = Self::youngest(StackAddr(fp), word);
        Self {
            place: slot.0 | frame.place | (usize::from(may_be_signed) * Self::IS_SIGNED),
            ..frame
        }
    }

    /// The word that would make the callee return elsewhere. A signed one cannot be forged.
    pub(crate) fn return_slot(self) -> Option<StackAddr> {
        (self.place != 0 && self.place & Self::IS_SIGNED == 0).then_some(StackAddr(self.place))
    }

    /// The first word past the return address. On x86-64, and wherever a callee saves its record
    /// first, that is the stack pointer at the call.
    pub(crate) fn sp(self) -> Option<StackAddr> {
        let slot = self.place & !Self::IS_SIGNED;
        (slot != 0).then(|| StackAddr(slot + WORD))
    }
}

/// What a cursor finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Found {
    Jit(JitFrame),
    Marker(u64),
    /// The word of a holder, and where that anchor ends.
    Held {
        word: usize,
        end: StackAddr,
    },
    /// So many words of heap references.
    Roots {
        first: StackAddr,
        count: usize,
    },
}

/// Goes from younger frames to older. After a bad frame pointer it goes on at the next anchor.
pub(crate) struct Cursor<'a> {
    stack: StackView,
    code: &'a Range<CodeAddr>,
    frame: Result<Option<JitFrame>, BadLink>,
    anchor: StackAddr,
    /// Anchors that share a Rust frame can lie in any order, so their progress is checked by count.
    anchors_left: usize,
}

impl<'a> Cursor<'a> {
    pub(crate) fn new(stack: StackView, code: &'a Range<CodeAddr>, anchor: StackAddr) -> Self {
        let size = stack.bounds.high.0.saturating_sub(stack.bounds.low.0);
        Self { stack, code, frame: Ok(None), anchor, anchors_left: size / (Anchor::WORDS * WORD) }
    }

    /// Begins with the run of `frame`, which no anchor need lead to.
    pub(crate) fn starting_at(self, frame: Option<JitFrame>) -> Self {
        Self { frame: Ok(frame), ..self }
    }

    /// The frame that called the owner of the frame record at `record`.
    #[inline]
    pub(crate) fn caller(&self, record: StackAddr) -> Result<JitFrame, BadLink> {
        let [fp, pc] = self.stack.read("frame pointer", record)?;
        Ok(JitFrame::returning_through(StackAddr(record.0 + WORD), fp, pc, self.stack.may_sign))
    }

    // What it gives is too large for registers, and reading that back costs more than the step. Unoptimised,
    // inlining would only take more of a signal handler's stack.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn step(&mut self) -> Result<Option<Found>, BadLink> {
        loop {
            let frame = std::mem::replace(&mut self.frame, Ok(None))?;
            if let Some(frame) = frame.filter(|frame| self.code.contains(&frame.pc.call_site())) {
                self.frame = match frame.sp().is_some_and(|sp| frame.fp < sp) {
                    true => Err(BadLink("backward frame pointer", frame.fp)),
                    false => self.caller(frame.fp).map(Some),
                };
                return Ok(Some(Found::Jit(frame)));
            }
            let anchor = std::mem::replace(&mut self.anchor, StackAddr(0));
            if anchor == StackAddr(0) {
                return Ok(None);
            }
            let [older, fp, word] = self.stack.read::<{ Anchor::WORDS }>("anchor", anchor)?;
            let left = self.anchors_left.checked_sub(1).ok_or(BadLink("looping anchor", anchor))?;
            (self.anchor, self.anchors_left) = (StackAddr(older), left);
            match fp {
                Anchor::MARKER => return Ok(Some(Found::Marker(word as u64))),
                Anchor::HOLDER => {
                    let end = StackAddr(anchor.0 + Anchor::WORDS * WORD);
                    return Ok(Some(Found::Held { word, end }));
                }
                Anchor::ROOTS..Anchor::BY_SLOT => {
                    return Ok(Some(Found::Roots {
                        first: StackAddr(word),
                        count: fp - Anchor::ROOTS,
                    }));
                }
                Anchor::BY_SLOT.. => {
                    let (slot, fp) =
                        (StackAddr(word & !Anchor::MAY_BE_SIGNED), fp - Anchor::BY_SLOT);
                    let [pc] = self.stack.read("return slot", slot)?;
                    self.frame =
                        Ok(Some(JitFrame::returning_through(slot, fp, pc, slot.0 != word)));
                }
                _ => self.frame = Ok(Some(JitFrame::youngest(StackAddr(fp), word))),
            }
        }
    }
}

impl Iterator for Cursor<'_> {
    type Item = Result<Found, BadLink>;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn next(&mut self) -> Option<Self::Item> {
        self.step().transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CODE: Range<CodeAddr> = CodeAddr(0x100)..CodeAddr(0x200);

    /// The address of the `index`th word of a stack that lies only in a copy.
    fn at(index: usize) -> usize {
        0x1000 + index * WORD
    }

    fn walk(copy: &[usize]) -> Vec<Result<Found, BadLink>> {
        let bounds = StackBounds { low: StackAddr(at(0)), high: StackAddr(at(copy.len())) };
        let offset = copy.as_ptr().expose_provenance().wrapping_sub(at(0)).cast_signed();
        // SAFETY: all of the bounds lie in `copy`.
        Cursor::new(unsafe { StackView::new(bounds, offset) }, &CODE, bounds.low).collect()
    }

    #[test]
    fn frame_in_a_copy_has_its_pointers_and_return_slot_as_at_home() {
        let found = walk(&[0, at(3), 0x110, at(6), 0x120, 0, 0, 0x999]);
        let [Ok(Found::Jit(young)), Ok(Found::Jit(old))] = found[..] else { panic!("{found:?}") };
        assert_eq!((young.pc.0, young.fp.0, young.sp()), (0x110, at(3), None));
        assert_eq!((old.pc.0, old.fp.0), (0x120, at(6)));
        assert_eq!([old.return_slot(), old.sp()], [4, 5].map(|index| Some(StackAddr(at(index)))));
    }

    #[test]
    fn anchor_with_a_return_slot_leads_to_the_address_that_is_there() {
        let found = walk(&[0, at(4) | Anchor::BY_SLOT, at(3), 0x110, 0, 0x999]);
        let [Ok(Found::Jit(frame))] = found[..] else { panic!("{found:?}") };
        assert_eq!((frame.pc.0, frame.fp.0), (0x110, at(4)));
        assert_eq!(frame.return_slot(), Some(StackAddr(at(3))));
        let outside = walk(&[0, Anchor::BY_SLOT, at(3)]);
        assert_eq!(outside, [Err(BadLink("return slot", StackAddr(at(3))))]);
    }

    #[test]
    fn bad_link_is_named_and_ends_only_its_own_run() {
        for (fp, what) in [(at(7), "backward frame pointer"), (at(9), "frame pointer")] {
            let found = walk(&[at(3), at(6), 0x110, 0, Anchor::MARKER, 7, fp, 0x120, 0, 0]);
            assert_eq!(found[2..], [Err(BadLink(what, StackAddr(fp))), Ok(Found::Marker(7))]);
        }
        let looping = walk(&[at(0), Anchor::HOLDER, 7, 0, 0, 0]);
        assert_eq!(
            looping[1..],
            [
                Ok(Found::Held { word: 7, end: StackAddr(at(3)) }),
                Err(BadLink("looping anchor", StackAddr(at(0))))
            ]
        );
        assert_eq!(walk(&[at(1), 0, 0])[1..], [Err(BadLink("anchor", StackAddr(at(1))))]);
    }

    #[test]
    fn return_address_that_may_be_signed_has_no_slot_to_change() {
        let slot_of =
            |is_signed| JitFrame::returning_through(StackAddr(64), 0, 0, is_signed).return_slot();
        assert_eq!([false, true].map(slot_of), [Some(StackAddr(64)), None]);
    }

    #[cfg(all(not(loom), target_arch = "x86_64"))]
    #[test]
    fn bad_link_is_forgiven_only_on_a_stack_whose_thread_may_have_jumped() {
        let stack = crate::stack::pretend::Pretend::new(8);
        // SAFETY: the slot is ours.
        let is_trusted =
            || unsafe { by_anchors(&stack.slot, || Err(BadLink("link", StackAddr(0)))) };
        stack.leave_with_copy(0);
        assert!(!is_trusted());
        stack.slot.leave_empty();
        testkit::aborts("bad link", || _ = is_trusted());
    }
}
