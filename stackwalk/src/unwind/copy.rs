//! A copy of the live words of stacks, for a conservative scan that cannot be made in place.
//!
//! That is so for a stopped thread, which should soon go on, and under the host's checkers. The copy has the locals that
//! AddressSanitizer has moved off a stack, and Memcheck takes all of it to be initialised.

use super::cursor::{BadLink, StackView};
use crate::addr::{StackAddr, StackBounds};
use crate::stack::Slot;
use crate::sys;
use std::ops::Range;

/// Only [`reserve`](Self::reserve) allocates, so it can be filled while a thread is stopped (rule 11).
#[derive(Default)]
pub(crate) struct StackCopy {
    words: Vec<usize>,
    /// How many more there was no room for.
    missing: usize,
    /// Those of the last stack, in order.
    fake_frames: Vec<Range<StackAddr>>,
}

impl StackCopy {
    /// Whether every conservative scan in this process needs one.
    pub(super) fn is_always_needed() -> bool {
        sys::has_fake_stacks() || sys::is_under_valgrind()
    }

    /// The saved registers of a stack that is not running, and its words from its stack pointer to `end`.
    ///
    /// # Safety
    /// The caller owns `slot`, whose `sp` describes the stack as it is.
    #[cold]
    pub(super) unsafe fn of(slot: &Slot, end: StackAddr) -> Result<Vec<usize>, BadLink> {
        let (mut copy, live) = (Self::default(), StackBounds { low: slot.sp(), high: end });
        loop {
            copy.reserve();
            // SAFETY: the slot is ours.
            let (registers, stack) = unsafe { (slot.registers(), StackView::of(slot)) };
            copy.append(registers.iter().copied().chain(stack.words(live.low..end)?), &[live]);
            if copy.is_whole() {
                return Ok(copy.words);
            }
        }
    }

    /// Empties it. If it was not whole, it makes room for twice what it was given, since stacks may grow meanwhile.
    pub(crate) fn reserve(&mut self) {
        /// Enough for most threads to be stopped only once.
        const FIRST_WORDS: usize = 4096;
        /// The least that a fake frame adds.
        const FRAME_WORDS: usize = 4;

        let wanted =
            if self.is_whole() { FIRST_WORDS } else { 2 * (self.words.len() + self.missing) };
        self.missing = 0;
        self.words.clear();
        self.words.reserve(wanted);
        if sys::has_fake_stacks() {
            self.fake_frames.clear();
            self.fake_frames.reserve(self.words.capacity() / FRAME_WORDS + 1);
        }
    }

    /// Whether it has had room for everything since it was emptied.
    pub(crate) fn is_whole(&self) -> bool {
        self.missing == 0
    }

    pub(crate) fn words(&self) -> &[usize] {
        &self.words
    }

    /// Adds the `words` of one stack, whose frames lie in `live` and are not changing. Gives where they are in the copy.
    pub(crate) fn append(
        &mut self,
        words: impl Iterator<Item = usize>,
        live: &[StackBounds],
    ) -> Range<usize> {
        let start = self.words.len();
        sys::unreported(|| self.push_all(words));
        sys::mark_defined(&mut self.words[start..]);
        if sys::has_fake_stacks() {
            self.append_fake_frames(start, live);
        }
        start..self.words.len()
    }

    /// A fake frame may hold the only pointer to another, as where it has a callee-saved register.
    fn append_fake_frames(&mut self, mut next: usize, live: &[StackBounds]) {
        self.fake_frames.clear();
        while let Some(&word) = self.words.get(next).filter(|_| self.is_whole()) {
            next += 1;
            let addr = StackAddr(word);
            let at = self.fake_frames.partition_point(|frame| frame.end <= addr);
            let after = self.fake_frames.get(at).cloned();
            if !after.as_ref().is_some_and(|frame| frame.contains(&addr))
                && !live.iter().any(|part| part.contains(addr))
                && let Some(frame) = sys::fake_frame(word)
                && after.as_ref() != Some(&frame.locals)
                && live.iter().any(|&part| frame.is_of(part))
            {
                // SAFETY: its call has not returned.
                self.push_all(unsafe { sys::words_in(frame.locals.start.0..frame.locals.end.0) });
                self.fake_frames.insert(at, frame.locals);
            }
        }
    }

    fn push_all(&mut self, words: impl Iterator<Item = usize>) {
        words.for_each(|word| match self.words.len() < self.words.capacity() {
            true => self.words.push(word),
            false => self.missing += 1,
        });
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::stack::pretend::Pretend;
    use crate::{CodeAddr, Frame, Registry, WalkOptions, Walker, arch};
    use std::hint::black_box;
    use std::ops::ControlFlow;

    #[test]
    fn copy_has_every_live_word_however_many_there_are() {
        let stack = Pretend::new(10_000);
        stack.slot.leave_at(stack.at(3));
        // SAFETY: the slot is ours.
        let copy = unsafe { StackCopy::of(&stack.slot, stack.at(9_000)) };
        assert_eq!(copy, Ok((3..9_000).collect()));
    }

    #[test]
    fn only_reserving_allocates_and_then_for_twice_what_was_wanted() {
        let mut copy = StackCopy::default();
        copy.reserve();
        let room = copy.words.capacity();
        copy.push_all(0..3 * room);
        assert_eq!((copy.is_whole(), copy.words.capacity()), (false, room));
        copy.reserve();
        assert!(copy.is_whole() && (6 * room..12 * room).contains(&copy.words.capacity()));
    }

    /// Runs `work` under a frame that has `!complement` in a local, and gives it that local's address.
    #[inline(never)]
    fn with_local(complement: usize, work: &mut dyn FnMut(usize)) {
        // The sanitizer gives no fake frame to a function that has assembly, as `black_box` is.
        #[inline(never)]
        fn address_of(local: &[usize; 2]) -> usize {
            black_box(local).as_ptr().expose_provenance()
        }
        let local = [!complement, 0];
        work(address_of(&local));
        address_of(&local);
    }

    #[test]
    fn each_fake_frame_of_the_stack_is_copied_once_and_without_allocating() {
        let check = |[older, younger]: [usize; 2]| {
            let sp = arch::stack_pointer();
            let own = StackBounds { low: sp, ..crate::registry::own_stack(sp).unwrap() };
            let copies = |words: &[usize], live| {
                let mut copy = StackCopy::default();
                copy.reserve();
                // The smallest fake frame has four words of locals.
                let has_room = copy.fake_frames.capacity() > copy.words.capacity() / 4;
                assert_eq!(has_room, sys::has_fake_stacks());
                copy.append(words.iter().copied(), &[live]);
                [!1, !2].map(|local| copy.words().iter().filter(|&&it| it == local).count())
            };
            // Without the sanitizer, the locals lie among the stack's own words.
            let once = [usize::from(sys::has_fake_stacks()); 2];
            for [first, second] in [[older, younger], [younger, older]] {
                assert_eq!(copies(&[first, second, first, second, first - 16], own), once);
            }
            assert_eq!(copies(&[older, younger], Pretend::new(8).slot.bounds.get()), [0; 2]);
        };
        with_local(1, &mut |older| with_local(2, &mut |younger| check([older, younger])));
    }

    #[test]
    fn conservative_walk_finds_a_local_wherever_the_sanitizer_has_put_it() {
        const WORD: usize = 0x5eed_0010;
        let (registry, mut is_found) = (Registry::new(), false);
        let code = CodeAddr(WORD - 8)..CodeAddr(WORD + 8);
        let options = Box::new(WalkOptions::new(code, Walker::Conservative));
        let mut walk = || {
            let visit = |_: &_, frames: &[Frame]| {
                is_found |= frames.contains(&Frame::Word(CodeAddr(WORD)));
                ControlFlow::Continue(())
            };
            let walk = || registry.walk_all_stack_frames(&options, visit).unwrap();
            std::thread::scope(|scope| _ = scope.spawn(walk));
        };
        registry.attach(|it| with_local(!WORD, &mut |_| it.blocking(&mut walk))).unwrap();
        assert!(is_found);
    }
}
