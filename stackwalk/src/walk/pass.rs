//! A walk's one pass over the slots.

use crate::carrier::Registry;
use crate::plant;
use crate::stack::{Backlog, Claim, StackTable};
use crate::sync::{Arc, scaled};
use crate::unwind::Search;
use std::collections::VecDeque;
use std::ops::Range;

/// A parked stack is rarely in the processor's cache, and each frame gives the address of the next.
/// So this many are prefetched at a time, the next to be visited among them.
const LOOKAHEAD: usize = scaled(4, 2);

/// The slots that are still to be visited, in order.
pub(crate) struct Pass {
    prefetched: VecDeque<usize>,
    rest: Range<usize>,
    /// In a walk of dirty stacks, the first slot in `rest` that has the flag, or else its end.
    flagged: Option<usize>,
    /// The walk's own, unless it is empty.
    backlog: Option<Arc<Backlog>>,
    others: Vec<Arc<Backlog>>,
}

impl Pass {
    /// Every carrier has answered, so stacks may be claimed. With no backlog, it takes every slot.
    pub(crate) fn new(registry: &Registry, backlog: Option<&Arc<Backlog>>) -> Self {
        // A slot allocated after this is first mounted through the barrier, with no frames.
        let (stacks, end) = (&registry.shared.stacks, registry.shared.stacks.len());
        let mut others = registry.shared.backlogs.all();
        others.retain(|other| backlog.is_some_and(|own| !Arc::ptr_eq(own, other)));
        Self {
            prefetched: VecDeque::new(),
            rest: 0..end,
            flagged: backlog.map(|_| stacks.next_dirty(0, end).unwrap_or(end)),
            backlog: backlog.filter(|own| own.first_from(0).is_some()).cloned(),
            others,
        }
    }

    /// The walk is about to deal with this slot.
    pub(crate) fn forget(&self, index: usize) {
        self.backlog.iter().for_each(|backlog| backlog.remove(index));
    }

    /// The walk has cleared this slot's flag (rule 18).
    pub(crate) fn tell_others(&self, index: usize) {
        plant!(KeepDirtToOneself => return);
        self.others.iter().for_each(|backlog| backlog.insert(index));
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
        let Range { start, end } = self.rest;
        if let Some(flagged) = &mut self.flagged {
            if *flagged < start {
                *flagged = stacks.next_dirty(start, end).unwrap_or(end);
            }
            let unseen = self.backlog.as_ref().and_then(|backlog| backlog.first_from(start));
            self.rest.start = unseen.map_or(*flagged, |unseen| unseen.min(*flagged));
        }
        self.rest.next()
    }
}
