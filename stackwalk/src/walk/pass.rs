//! A walk's one pass over the slots.

use crate::stack::{Claim, StackTable};
use crate::sync::scaled;
use crate::unwind::Search;
use std::collections::VecDeque;
use std::ops::Range;

/// A parked stack is rarely in the processor's cache, and each frame gives the address of the next.
/// So this many are prefetched at a time, the next to be visited among them.
const LOOKAHEAD: usize = scaled(4, 2);

/// The slots that are still to be visited, in order.
pub(crate) struct Pass {
    only_dirty: bool,
    prefetched: VecDeque<usize>,
    rest: Range<usize>,
}

impl Pass {
    /// Every carrier has answered, so stacks may be claimed.
    pub(crate) fn new(stacks: &StackTable, only_dirty: bool) -> Self {
        // A slot allocated after this is first mounted through the barrier, with no frames.
        Self { only_dirty, prefetched: VecDeque::new(), rest: 0..stacks.len() }
    }

    pub(crate) fn next(&mut self, stacks: &StackTable, search: &Search) -> Option<usize> {
        while self.prefetched.len() < LOOKAHEAD
            && let Some(index) = self.take(stacks)
        {
            let slot = stacks.slot(index);
            if let Claim::Won(claim) = slot.claim(|| ())
                && claim.word.has_frames()
            {
                // SAFETY: the stack is parked, and we hold its claim.
                unsafe { search.prefetch(slot) };
            }
            self.prefetched.push_back(index);
        }
        self.prefetched.pop_front()
    }

    fn take(&mut self, stacks: &StackTable) -> Option<usize> {
        if self.only_dirty {
            let Range { start, end } = self.rest;
            self.rest.start = stacks.next_dirty(start, end).unwrap_or(end);
        }
        self.rest.next()
    }
}
