//! The two walkers: each turns one stack that is not changing into a list of frames.

use crate::addr::{CodeAddr, ReturnAddr, StackAddr, StackBounds, WORD};
use crate::arch;
use crate::stack::{Anchor, Slot};
use std::fmt;
use std::io::Write;
use std::ops::Range;

/// How frames are found. On one stack, the precise walker finds no code that the other does not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Walker {
    /// Tests every live word of the stack. It needs nothing from the compiler, and may report stale
    /// words.
    #[default]
    Conservative,
    /// Follows frame pointers from each [`Anchor`]. JIT code must keep frame pointers, and each call
    /// out of it that may reach a safepoint must push an anchor.
    Precise,
}

/// What a walker found on a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Frame {
    /// A JIT frame, found precisely.
    Return(ReturnAddr),
    /// The word of an [`Anchor::marker`].
    Marker(u64),
    /// A stack word or register that points into the code range, found conservatively; or the
    /// address in an [`Anchor::holder`].
    Word(CodeAddr),
}

impl Frame {
    /// The code that this frame keeps in use, if any.
    pub fn code(self) -> Option<CodeAddr> {
        match self {
            Self::Return(addr) => Some(addr.call_site()),
            Self::Word(addr) => Some(addr),
            Self::Marker(_) => None,
        }
    }
}

/// What to look for on each stack, and how.
#[derive(Clone, Debug)]
pub(crate) struct Search {
    pub(crate) code: Range<CodeAddr>,
    pub(crate) walker: Walker,
}

impl Search {
    /// Appends the frames of a stack to `frames`, youngest first.
    ///
    /// # Safety
    /// The caller owns `slot`, whose `sp` and anchors describe the stack as it is.
    pub(crate) unsafe fn collect(&self, slot: &Slot, frames: &mut Vec<Frame>) {
        let stack = StackView { slot, bounds: slot.bounds.get(), offset: slot.copy_offset() };
        match self.walker {
            Walker::Conservative => self.scan(&stack, frames),
            Walker::Precise => self.follow_anchors(&stack, frames),
        }
    }

    /// Asks for the first lines that [`collect`](Self::collect) will read.
    ///
    /// # Safety
    /// The caller owns `slot`.
    pub(crate) unsafe fn prefetch(&self, slot: &Slot) {
        const LINE: usize = 64;
        const LINES: usize = 8;
        let first = match self.walker {
            Walker::Conservative => slot.sp().0,
            Walker::Precise => slot.youngest_anchor.get().addr(),
        };
        if first != 0 {
            let (end, offset) = (slot.bounds.get().high.0, slot.copy_offset());
            let lines = (first..end).step_by(LINE).take(LINES);
            lines.for_each(|line| arch::prefetch(line.wrapping_add_signed(offset)));
        }
    }

    /// The frame that `word` stands for, if it points into the code range.
    #[inline]
    pub(crate) fn as_frame(&self, word: usize) -> Option<Frame> {
        let addr = CodeAddr(arch::strip_signature(word));
        self.code.contains(&addr).then_some(Frame::Word(addr))
    }

    fn scan(&self, stack: &StackView<'_>, frames: &mut Vec<Frame>) {
        let sp = stack.slot.sp();
        stack.check("stack pointer", sp, 0);
        // SAFETY: a view is made only by the slot's owner.
        let registers = unsafe { stack.slot.registers() };
        frames.extend(registers.iter().filter_map(|&word| self.as_frame(word)));
        let words = (sp.0..stack.bounds.high.0 & !(WORD - 1)).step_by(WORD);
        // SAFETY: each word lies between the stack pointer, just checked, and the stack's end.
        frames.extend(words.filter_map(|addr| self.as_frame(unsafe { stack.word(addr) })));
    }

    fn follow_anchors(&self, stack: &StackView<'_>, frames: &mut Vec<Frame>) {
        // Anchors that share a Rust frame can lie in any order, so progress is checked by count.
        let mut room = (stack.bounds.high.0 - stack.bounds.low.0) / (Anchor::WORDS * WORD);
        let mut anchor = StackAddr(stack.slot.youngest_anchor.get().addr());
        while anchor != StackAddr(0) {
            let [older, fp, word] = stack.read::<{ Anchor::WORDS }>("anchor", anchor);
            match fp {
                Anchor::MARKER => frames.push(Frame::Marker(word as u64)),
                Anchor::HOLDER => frames.extend(self.as_frame(word)),
                _ => self.follow_frame_pointers(stack, StackAddr(fp), word, frames),
            }
            room = room.checked_sub(1).unwrap_or_else(|| stack.reject("looping anchor", anchor));
            anchor = StackAddr(older);
        }
    }

    fn follow_frame_pointers(
        &self,
        stack: &StackView<'_>,
        mut fp: StackAddr,
        mut return_word: usize,
        frames: &mut Vec<Frame>,
    ) {
        let mut younger_fp = StackAddr(0);
        loop {
            let return_addr = ReturnAddr(arch::strip_signature(return_word));
            if !self.code.contains(&return_addr.call_site()) {
                return;
            }
            if fp <= younger_fp {
                stack.reject("backward frame pointer", fp);
            }
            frames.push(Frame::Return(return_addr));
            let [older_fp, older_return] = stack.read("frame pointer", fp);
            (younger_fp, fp, return_word) = (fp, StackAddr(older_fp), older_return);
        }
    }
}

/// A stack that the walker owns, addressed as at home wherever its bytes are now.
struct StackView<'a> {
    slot: &'a Slot,
    bounds: StackBounds,
    offset: isize,
}

impl StackView<'_> {
    fn read<const N: usize>(&self, what: &str, addr: StackAddr) -> [usize; N] {
        self.check(what, addr, N);
        // SAFETY: just checked; an anchor or frame record is live, so a copy includes it.
        std::array::from_fn(|index| unsafe { self.word(addr.0 + index * WORD) })
    }

    /// # Safety
    /// `addr` is an aligned address in the stack's live part.
    #[inline]
    unsafe fn word(&self, addr: usize) -> usize {
        // SAFETY: registration promises that the live part is readable, at home or at the offset.
        unsafe { arch::read_word(addr.wrapping_add_signed(self.offset)) }
    }

    fn check(&self, what: &str, addr: StackAddr, words: usize) {
        if !self.bounds.holds(addr, words) {
            self.reject(what, addr);
        }
    }

    #[cold]
    fn reject(&self, what: &str, addr: StackAddr) -> ! {
        let (id, StackBounds { low, high }) = (self.slot.own_word().id(), self.bounds);
        corrupt(format_args!("bad {what} {addr} on {id}, which spans {low}..{high}"))
    }
}

/// Going on could free live code, and unwinding would run on the same broken state.
#[cold]
pub(crate) fn corrupt(what: fmt::Arguments<'_>) -> ! {
    let _ = writeln!(std::io::stderr(), "stackwalk: {what}");
    std::process::abort()
}
