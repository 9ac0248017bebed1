//! How several users each keep their own record of what is dirty, while a mount sets one flag.
//!
//! Only one walk is open at a time. So whoever clears a stack's flag adds that stack to the *backlog* of
//! every other user, and a user's walk visits its backlog along with the flagged stacks (rule 18).

use super::segment::{SLOTS_PER_SEGMENT, SlotSet};
use crate::sync::plain::Mutex;
use std::collections::BTreeMap;

/// A sparse bitmap of slots, by segment. Walks take turns at it, so the lock orders nothing and loom does not see it.
#[derive(Debug, Default)]
pub(crate) struct Backlog(Mutex<BTreeMap<usize, SlotSet>>);

impl Backlog {
    pub(crate) fn insert_first(&self, slots: usize) {
        for segment in 0..slots.div_ceil(SLOTS_PER_SEGMENT) {
            self.change(segment, SlotSet::default(), SlotSet::below(segment, slots));
        }
    }

    pub(crate) fn change(&self, segment: usize, removed: SlotSet, added: SlotSet) {
        let mut segments = self.0.lock();
        match segments.get(&segment).copied().unwrap_or_default().without(removed).with(added) {
            set if set.is_empty() => segments.remove(&segment),
            set => segments.insert(segment, set),
        };
    }

    /// The first segment from this one on that has any slot here.
    pub(crate) fn first_from(&self, segment: usize) -> Option<(usize, SlotSet)> {
        self.0.lock().range(segment..).next().map(|(&segment, &set)| (segment, set))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    #[test]
    fn backlog_agrees_with_a_plain_set() {
        let mut random = fastrand::Rng::with_seed(1);
        for slots in [0, 1, 63, 64, 65, SLOTS_PER_SEGMENT, SLOTS_PER_SEGMENT + 1] {
            let (backlog, mut model) = (Backlog::default(), BTreeSet::from_iter(0..slots));
            backlog.insert_first(slots);
            for _ in 0..300 {
                let segments = std::iter::successors(backlog.first_from(0), |(segment, set)| {
                    assert!(!set.is_empty());
                    backlog.first_from(segment + 1)
                });
                assert!(
                    segments
                        .flat_map(|(segment, set)| set.slots(segment))
                        .eq(model.iter().copied())
                );

                let (slot, is_in) =
                    (random.usize(..3) * SLOTS_PER_SEGMENT + random.usize(..2), random.bool());
                let [mut removed, mut added] = [SlotSet::default(); 2];
                removed.set(slot, true);
                added.set(slot, is_in);
                backlog.change(slot / SLOTS_PER_SEGMENT, removed, added);
                if is_in {
                    model.insert(slot)
                } else {
                    model.remove(&slot)
                };
            }
        }
    }
}
