//! What every system's stacks have in common.

use super::fake_frame;
use crate::addr::{StackAddr, StackBounds, WORD};
use std::ops::Range;

/// The locals of one call, which AddressSanitizer has moved off the stack.
pub(crate) struct FakeFrame {
    pub(crate) locals: Range<StackAddr>,
    /// A little below the stack pointer of that call.
    pub(crate) real: StackAddr,
}

impl FakeFrame {
    /// Whether its call is on this part of a stack.
    pub(crate) fn is_of(&self, live: StackBounds) -> bool {
        /// The frame of the sanitizer's allocator, whose address `real` is.
        const ALLOCATOR: usize = 256;
        (live.low.0.saturating_sub(ALLOCATOR)..live.high.0).contains(&self.real.0)
    }

    pub(crate) fn holds(&self, addr: StackAddr, words: usize) -> bool {
        StackBounds { low: self.locals.start, high: self.locals.end }.holds(addr, words)
    }
}

/// Whether so many aligned words at `addr` are in the fake frame of a call that is on this part of a stack.
#[inline]
pub(crate) fn is_fake_local(addr: StackAddr, words: usize, live: StackBounds) -> bool {
    super::has_fake_stacks()
        && fake_frame(addr.0).is_some_and(|it| it.is_of(live) && it.holds(addr, words))
}

/// The aligned words of `memory`, as the machine sees them.
///
/// # Safety
/// They are readable for as long as the result is used.
#[inline]
pub(crate) unsafe fn words_in(memory: Range<usize>) -> impl Iterator<Item = usize> {
    let addresses = (memory.start.next_multiple_of(WORD)..memory.end & !(WORD - 1)).step_by(WORD);
    // SAFETY: each is readable and aligned.
    addresses.map(|addr| unsafe { crate::arch::read_word(addr) })
}
