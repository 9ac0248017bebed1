//! How a stack was left: where its live part ends, and what of it a walker must read from beside its slot (rule 15).
//!
//! | it was left | the slot keeps |
//! | --- | --- |
//! | from a frame that holds the registers, and lasts | nothing more |
//! | by mounting another stack | the two registers that the compiler does not spill |
//! | by a call whose frames return before the stack runs again, or from an alternate stack | a copy of those frames |

use super::anchor::Anchor;
use super::slot::Slot;
use crate::addr::{StackAddr, WORD};
use crate::arch::{self, Registers};
use crate::sys;
use std::mem::{self, MaybeUninit};
use std::ops::Range;

/// How many bytes of frames may return while a stack is away: a kibibyte of the embedder's, and ours.
pub(crate) const RETURNING_FRAMES: usize = 1536;

/// Flags in the bits that a stack pointer leaves clear.
const WITH_REGISTERS: usize = 1;
const WITH_FRAMES: usize = 1 << 1;
const SUSPENDING: usize = 1 << 2;
const MAY_JUMP: usize = 1 << 61;
const BLOCKED: usize = 1 << 62;
const MAY_SIGN: usize = 1 << 63;
const FLAGS: usize = WITH_REGISTERS | WITH_FRAMES | SUSPENDING | MAY_JUMP | BLOCKED | MAY_SIGN;

pub(super) struct Saved {
    registers: MaybeUninit<Registers>,
    frames: Vec<usize>,
    /// A digest of the anchors, with `MAY_JUMP`.
    anchors: usize,
    /// The same two, of each blocked region that is in an upcall.
    set_aside: Vec<(Vec<usize>, usize)>,
}

/// How a blocked stack was left, kept while it runs an upcall. It owns nothing, since a jump may skip it.
#[derive(Clone, Copy)]
pub(crate) struct Departure {
    sp: usize,
    /// How many older upcalls have a copy set aside.
    upcalls: usize,
}

impl Slot {
    /// Notes that the live part ends at `sp`, and holds the stack's registers.
    #[inline(always)]
    pub(crate) fn leave_at(&self, sp: StackAddr) {
        self.sp.set(sp.0);
    }

    /// Notes that it has no live part. Its bounds may end anywhere, so their bits must not pass for flags.
    #[inline]
    pub(crate) fn leave_empty(&self) {
        self.sp.set(self.bounds.get().high.0 & !FLAGS);
    }

    /// As `leave_at`, just before a switch away.
    #[inline(always)]
    pub(crate) fn suspend_at(&self, sp: StackAddr) {
        self.sp.set(sp.0 + SUSPENDING);
    }

    /// Notes that the live part ends at the caller's frame, which outlasts the switch, and keeps the
    /// registers that are not in it.
    ///
    /// # Safety
    /// The caller owns the slot.
    #[inline(always)]
    pub(crate) unsafe fn leave_here(&self) {
        // SAFETY: the caller owns it.
        let registers = unsafe { &mut self.saved().registers };
        self.sp.set(arch::save_registers(registers).0 + WITH_REGISTERS);
    }

    /// As `suspend_at`, for frames that may return before the switch.
    ///
    /// # Safety
    /// The caller owns the slot and runs on its stack, in a frame that is younger than `sp`.
    #[inline(never)]
    pub(crate) unsafe fn suspend_from_hook(&self, sp: StackAddr) {
        // SAFETY: they are the caller's own frames.
        unsafe { self.copy_frames(self.returning_frames(sp)) };
        self.sp.set(sp.0 + WITH_FRAMES + SUSPENDING);
    }

    /// As `leave_with_copy`, for a thread that returns from its youngest frames while it is blocked. The frame that
    /// has the variable `lasting` does not return, so the copy need go no further than that.
    ///
    /// # Safety
    /// As for `suspend_from_hook`.
    #[inline]
    pub(crate) unsafe fn leave_returning(&self, sp: StackAddr, lasting: StackAddr) {
        let frames = self.returning_frames(sp);
        let end = if frames.contains(&lasting) { lasting } else { frames.end };
        // SAFETY: they are the caller's own frames.
        unsafe { self.leave_with_copy(sp, sp..end) };
    }

    /// As `leave_at`, with a copy of `frames`. The thread may then even jump out of the frames that have its
    /// youngest anchors: a walker notices, and reads the stack conservatively.
    ///
    /// # Safety
    /// The caller owns the slot, and `frames` are readable and aligned.
    #[inline]
    pub(crate) unsafe fn leave_with_copy(&self, sp: StackAddr, frames: Range<StackAddr>) {
        self.sp.set(sp.0 & !FLAGS | WITH_FRAMES | MAY_JUMP);
        // SAFETY: the contracts are the same.
        unsafe {
            self.copy_frames(frames);
            self.saved().anchors = self.digest_of_anchors();
        }
    }

    /// # Safety
    /// The caller owns the slot, and has woken on its stack.
    #[inline]
    pub(crate) unsafe fn take_departure(&self) -> Departure {
        // SAFETY: the caller owns it.
        let left = Departure { sp: self.sp.get(), upcalls: unsafe { self.upcalls() } };
        if left.sp & WITH_FRAMES != 0 {
            // SAFETY: as above.
            let saved = unsafe { self.saved() };
            saved.set_aside.push((mem::take(&mut saved.frames), saved.anchors));
        }
        left
    }

    /// How many departures with a copy have been taken, and not restored.
    ///
    /// # Safety
    /// The caller owns the slot.
    #[inline]
    pub(crate) unsafe fn upcalls(&self) -> usize {
        // SAFETY: the cells are the owner's.
        unsafe { &*self.saved.get() }.as_ref().map_or(0, |it| it.set_aside.len())
    }

    /// Gives up all but that many, whose ends a jump has skipped.
    ///
    /// # Safety
    /// The caller owns the slot.
    #[inline]
    pub(crate) unsafe fn keep_upcalls(&self, count: usize) {
        // SAFETY: the cells are the owner's.
        let saved = unsafe { &mut *self.saved.get() };
        if let Some(saved) = saved.as_mut().filter(|it| it.set_aside.len() > count) {
            saved.set_aside.truncate(count);
        }
    }

    /// Leaves the stack as it was left before.
    ///
    /// # Safety
    /// The caller owns the slot, and `left` was taken from it in a blocked region that has not ended.
    #[inline]
    pub(crate) unsafe fn restore_departure(&self, left: Departure) {
        if left.sp & WITH_FRAMES != 0 {
            // SAFETY: the caller owns it.
            let saved = unsafe { self.saved() };
            saved.set_aside.truncate(left.upcalls + 1);
            (saved.frames, saved.anchors) = saved.set_aside.pop().unwrap_or_default();
        } else {
            // SAFETY: as above.
            unsafe { self.keep_upcalls(left.upcalls) };
        }
        self.sp.set(left.sp);
    }

    /// Adds that the stack, which has just been left, parks in a blocked region: its thread runs on, on that stack.
    #[inline]
    pub(crate) fn note_blocked(&self) {
        self.sp.set(self.sp.get() | BLOCKED);
    }

    #[inline]
    pub(crate) fn is_blocked(&self) -> bool {
        self.sp.get() & BLOCKED != 0
    }

    /// Adds that the JIT frames of this parked stack may have signed return addresses, until it is next left.
    pub(crate) fn note_signing(&self) {
        self.sp.set(self.sp.get() | MAY_SIGN);
    }

    #[inline]
    pub(crate) fn may_sign(&self) -> bool {
        arch::signing::is_possible() && self.sp.get() & MAY_SIGN != 0
    }

    /// Whether the stack was last left by a switch of its own, since this was last asked.
    pub(crate) fn take_suspension(&self) -> bool {
        self.sp.replace(self.sp.get() & !SUSPENDING) & SUSPENDING != 0
    }

    #[inline]
    pub(crate) fn sp(&self) -> StackAddr {
        StackAddr(self.sp.get() & !FLAGS)
    }

    /// The registers that the stack was left with, unless they lie on it.
    ///
    /// # Safety
    /// The caller owns the slot for as long as it uses the result.
    #[inline]
    pub(crate) unsafe fn registers(&self) -> &[usize] {
        // SAFETY: the cells are the owner's.
        match (unsafe { &*self.saved.get() }, self.sp.get() & (WITH_REGISTERS | WITH_FRAMES)) {
            // SAFETY: `leave_here` sets the flag once it has filled them.
            (Some(saved), WITH_REGISTERS) => unsafe { saved.registers.assume_init_ref() },
            (Some(saved), WITH_FRAMES) => &saved.frames,
            _ => &[],
        }
    }

    /// Those of the [`registers`](Self::registers) that are a copy of frames.
    ///
    /// # Safety
    /// As for `registers`.
    pub(crate) unsafe fn copied_frames(&self) -> &[usize] {
        // SAFETY: the contracts are the same.
        if self.sp.get() & WITH_FRAMES == 0 { &[] } else { unsafe { self.registers() } }
    }

    /// Whether its thread may have jumped out of frames that have anchors.
    #[inline]
    pub(crate) fn may_jump(&self) -> bool {
        self.sp.get() & MAY_JUMP != 0
    }

    /// Whether the anchors of a stack that [may jump](Self::may_jump) are those that it was left with.
    ///
    /// # Safety
    /// The caller owns the slot.
    pub(crate) unsafe fn has_same_anchors(&self) -> bool {
        // SAFETY: the cells are the owner's.
        unsafe {
            (*self.saved.get()).as_ref().is_some_and(|it| it.anchors == self.digest_of_anchors())
        }
    }

    /// # Safety
    /// The caller owns the slot, whose stack is at home.
    #[inline]
    unsafe fn digest_of_anchors(&self) -> usize {
        // SAFETY: the contracts are the same.
        if self.anchor() == StackAddr(0) { 0 } else { unsafe { self.digest_of_some_anchors() } }
    }

    /// # Safety
    /// As for `digest_of_anchors`.
    unsafe fn digest_of_some_anchors(&self) -> usize {
        const ODD: usize = 0x9e37_79b9_7f4a_7c15;
        let live = crate::addr::StackBounds { low: self.sp(), ..self.bounds.get() };
        let (mut anchor, mut digest) = (self.anchor(), 0_usize);
        for _ in 0..live.high.0.saturating_sub(self.bounds.get().low.0) / (Anchor::WORDS * WORD) {
            if !live.holds(anchor, Anchor::WORDS)
                && !sys::is_fake_local(anchor, Anchor::WORDS, live)
            {
                break;
            }
            // SAFETY: they lie in a frame of the stack.
            let word = |at: usize| unsafe { arch::read_word(anchor.0 + at * WORD) };
            let mut words: [_; Anchor::WORDS] = sys::unreported(|| std::array::from_fn(word));
            sys::mark_defined(&mut words);
            digest = words
                .iter()
                .fold(digest, |sum, word| (sum.rotate_left(23) ^ word).wrapping_mul(ODD));
            anchor = StackAddr(words[0]);
        }
        digest
    }

    #[inline]
    fn returning_frames(&self, sp: StackAddr) -> Range<StackAddr> {
        sp..StackAddr((sp.0 + RETURNING_FRAMES).min(self.bounds.get().high.0))
    }

    /// # Safety
    /// As for `leave_with_copy`.
    #[inline]
    unsafe fn copy_frames(&self, frames: Range<StackAddr>) {
        // SAFETY: the caller owns the slot.
        let copy = unsafe { &mut self.saved().frames };
        let start = frames.start.0.next_multiple_of(WORD);
        let count = frames.end.0.saturating_sub(start) / WORD;
        copy.clear();
        if copy.capacity() < count {
            std::hint::cold_path();
            sys::keeping_errno(|| copy.reserve(count));
        }
        // SAFETY: the words can be read, and there is room for them.
        unsafe {
            arch::copy_words(start, copy.as_mut_ptr(), count);
            copy.set_len(count);
        }
    }

    /// # Safety
    /// The caller owns the slot, and makes no other use of what it has saved meanwhile.
    #[inline(always)]
    #[expect(clippy::mut_from_ref)]
    unsafe fn saved(&self) -> &mut Saved {
        #[cold]
        fn new() -> Box<Saved> {
            let (registers, frames, set_aside) = (MaybeUninit::uninit(), Vec::new(), Vec::new());
            sys::keeping_errno(|| Box::new(Saved { registers, frames, anchors: 0, set_aside }))
        }
        // SAFETY: the cells are the owner's.
        unsafe { &mut *self.saved.get() }.get_or_insert_with(new)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::stack::pretend::Pretend;

    fn copy_of(stack: &Pretend) -> Vec<usize> {
        // SAFETY: the slot is ours.
        unsafe { stack.slot.copied_frames() }.to_vec()
    }

    fn has_same_anchors(stack: &Pretend) -> bool {
        // SAFETY: the slot is ours.
        unsafe { stack.slot.has_same_anchors() }
    }

    #[test]
    fn each_upcall_gives_back_the_copy_that_it_found_though_a_jump_skips_younger_ones() {
        let stack = Pretend::new(64);
        // SAFETY: the slot is ours, and each departure is restored at most once, youngest first.
        unsafe {
            let state = || (stack.slot.sp(), copy_of(&stack), stack.slot.upcalls());
            let [outer, middle, _skipped] = [40, 30, 20].map(|index| {
                stack.leave_with_copy(index);
                stack.slot.take_departure()
            });
            stack.slot.leave_at(stack.at(10));
            stack.slot.restore_departure(stack.slot.take_departure());
            assert_eq!(state(), (stack.at(10), vec![], 3));
            stack.slot.restore_departure(middle);
            assert_eq!(state(), (stack.at(30), vec![30, 31], 1));
            stack.slot.restore_departure(outer);
            assert_eq!(state(), (stack.at(40), vec![40, 41], 0));

            stack.slot.leave_at(stack.at(10));
            let without_a_copy = stack.slot.take_departure();
            stack.leave_with_copy(8);
            let _skipped = stack.slot.take_departure();
            stack.slot.restore_departure(without_a_copy);
            assert_eq!(state(), (stack.at(10), vec![], 0));

            stack.leave_with_copy(40);
            (0..3).for_each(|_| _ = stack.slot.take_departure());
            stack.slot.keep_upcalls(1);
            assert_eq!(stack.slot.upcalls(), 1);
        }
    }

    #[test]
    fn change_to_any_bit_of_a_live_anchor_is_noticed_and_no_other_is() {
        let stack = Pretend::new(100);
        let anchors = Vec::from_iter((20..97).step_by(4));
        // The oldest is dead, and so ends the list.
        [10].iter()
            .chain(anchors.iter().rev())
            .for_each(|&index| stack.push_anchor(index, 7, index));
        stack.leave_with_copy(16);
        assert!(stack.slot.may_jump());
        for (index, word) in stack.words.iter().enumerate() {
            let is_in_an_anchor =
                anchors.iter().any(|&it| (it..it + Anchor::WORDS).contains(&index));
            for bit in 0..usize::BITS {
                word.update(|it| it ^ 1 << bit);
                assert_eq!(has_same_anchors(&stack), !is_in_an_anchor, "bit {bit} of word {index}");
                word.update(|it| it ^ 1 << bit);
            }
        }
        stack.write(24, &[stack.at(20).0]);
        assert!(!has_same_anchors(&stack), "a loop is a change, and ends");
    }

    #[test]
    fn hook_leaves_a_copy_of_the_frames_that_may_return_and_a_mount_leaves_none() {
        let stack = Pretend::new(400);
        // SAFETY: the slot and the words are ours.
        unsafe { stack.slot.suspend_from_hook(stack.at(8)) };
        assert_eq!((stack.slot.sp(), stack.slot.may_jump()), (stack.at(8), false));
        assert_eq!(copy_of(&stack), Vec::from_iter(8..8 + RETURNING_FRAMES / WORD));
        assert_eq!([(); 2].map(|()| stack.slot.take_suspension()), [true, false]);

        // SAFETY: as above.
        unsafe { stack.slot.leave_here() };
        assert_eq!(copy_of(&stack), []);
    }

    #[test]
    fn notes_last_until_the_stack_is_next_left_and_do_not_move_its_pointer() {
        let Pretend { slot, words } = &Pretend::new(8);
        let high = StackAddr(words.as_ptr_range().end.addr());
        let notes = || (slot.is_blocked(), slot.sp.get() & MAY_SIGN != 0, slot.sp());
        slot.leave_empty();
        assert_eq!((notes(), slot.may_sign()), ((false, false, high), false));
        for _ in 0..2 {
            slot.note_blocked();
            slot.note_signing();
            assert_eq!(
                (notes(), slot.may_sign()),
                ((true, true, high), arch::signing::is_possible())
            );
        }
    }
}
