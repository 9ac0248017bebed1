//! A walk's one pass over the slots, which any number of threads can share.
//!
//! Each thread takes a *segment* of 512 slots at a time. A cycle's helpers do so, and may leave at any time.

use crate::id::{Epoch, StackId};
use crate::plant;
use crate::registry::Registry;
use crate::stack::{Backlog, SLOTS_PER_SEGMENT, SlotSet, Slots};
use crate::sync::{Arc, plain};
use crate::unwind::Search;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A walk that has been announced. It closes once nobody has this, and so once no stack is claimed for it.
pub(crate) struct Opening {
    pub(crate) registry: Registry,
    pub(crate) search: Search,
    pub(crate) epoch: Epoch,
}

impl Drop for Opening {
    fn drop(&mut self) {
        self.registry.shared.carriers.close();
    }
}

/// Which parked stacks a walk visits.
#[derive(Default)]
pub(crate) struct Scope {
    pub(crate) takes_all: bool,
    /// Those of the users for whom it makes stacks clean. The first may ask to see one again.
    pub(crate) backlogs: Vec<Arc<Backlog>>,
}

impl Scope {
    pub(crate) const ALL: Self = Self { takes_all: true, backlogs: Vec::new() };
}

/// Hands out each slot in the scope once. Neither the count nor the lock orders anything, so loom does not see them.
pub(crate) struct Pass {
    pub(crate) opening: Arc<Opening>,
    scope: Scope,
    others: Vec<Arc<Backlog>>,
    end: usize,
    next_segment: AtomicUsize,
    /// Slots that a thread took, and did not get to.
    left_over: plain::Mutex<Vec<usize>>,
}

/// What a thread has done to the slots of one segment, and has yet to tell the backlogs.
#[derive(Default)]
pub(super) struct Changes {
    pub(super) segment: usize,
    pub(super) visited: SlotSet,
    pub(super) cleaned: SlotSet,
    pub(super) wanted_again: SlotSet,
}

impl Pass {
    /// Every carrier has answered, so stacks may be claimed.
    pub(super) fn new(opening: Arc<Opening>, scope: Scope) -> Self {
        let shared = &opening.registry.shared;
        // A slot allocated after this is first mounted through the barrier, with no frames.
        let end = shared.stacks.len();
        let mut others = if scope.backlogs.is_empty() { Vec::new() } else { shared.backlogs.all() };
        others.retain(|other| !scope.backlogs.iter().any(|own| Arc::ptr_eq(own, other)));
        Self { opening, scope, others, end, next_segment: 0.into(), left_over: Default::default() }
    }

    pub(super) fn cleans(&self) -> bool {
        !self.scope.backlogs.is_empty()
    }

    /// The next slots that no thread has had. `flagged` is the caller's own, and spares it a search.
    pub(super) fn take_segment(&self, flagged: &mut Option<usize>) -> Option<Slots> {
        let (stacks, segments) =
            (&self.opening.registry.shared.stacks, self.end.div_ceil(SLOTS_PER_SEGMENT));
        loop {
            let from = self.next_segment.load(Relaxed);
            let (mut segment, mut slots) = (from, SlotSet::below(from, self.end));
            if !self.scope.takes_all {
                let search = || stacks.next_dirty(from * SLOTS_PER_SEGMENT, self.end);
                let known = flagged.filter(|&segment| segment >= from);
                segment = *flagged.insert(
                    known.unwrap_or_else(|| search().map_or(segments, |it| it / SLOTS_PER_SEGMENT)),
                );
                slots = SlotSet::default();
                for (next, unseen) in
                    self.scope.backlogs.iter().filter_map(|it| it.first_from(from))
                {
                    if next <= segment {
                        (segment, slots) =
                            (next, if next == segment { slots.with(unseen) } else { unseen });
                    }
                }
            }
            if segment >= segments {
                return None;
            }
            if self.next_segment.compare_exchange(from, segment + 1, Relaxed, Relaxed).is_ok() {
                if *flagged == Some(segment) {
                    slots = slots.with(stacks.dirty_in(segment));
                }
                return Some(slots.within(SlotSet::below(segment, self.end)).slots(segment));
            }
        }
    }

    /// Has the first user see a stack next time too, though the pass has dealt with it.
    pub(crate) fn want_again(&self, stack: StackId) {
        let mut wanted = SlotSet::default();
        wanted.set(stack.slot(), true);
        self.scope.backlogs[0].change(stack.slot() / SLOTS_PER_SEGMENT, SlotSet::default(), wanted);
    }

    pub(super) fn take_left_over(&self) -> Option<usize> {
        self.left_over.lock().pop()
    }

    pub(super) fn give_back(&self, slots: impl Iterator<Item = usize>) {
        self.left_over.lock().extend(slots);
    }

    pub(super) fn settle(&self, Changes { segment, visited, cleaned, mut wanted_again }: Changes) {
        if visited.is_empty() {
            return;
        }
        for backlog in &self.scope.backlogs {
            backlog.change(segment, visited, std::mem::take(&mut wanted_again));
        }
        plant!(KeepDirtToOneself => return);
        // Rule 18.
        self.others.iter().for_each(|backlog| backlog.change(segment, SlotSet::default(), cleaned));
    }
}
