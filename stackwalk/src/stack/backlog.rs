//! How several users each keep their own record of what is dirty, while a mount sets one flag.
//!
//! Only one walk is open at a time. So whoever clears a stack's flag adds that stack to the *backlog* of
//! every other user, and a user's walk visits its backlog along with the flagged stacks (rule 18).

use super::segment::{SLOTS_PER_SHARE, SlotSet};
use crate::sync::plain::Mutex;
use std::collections::BTreeMap;

/// A sparse bitmap of slots, by share. Walks take turns at it, so the lock orders nothing and loom does not see it.
#[derive(Debug, Default)]
pub(crate) struct Backlog(Mutex<BTreeMap<usize, SlotSet>>);

impl Backlog {
    pub(crate) fn insert_first(&self, slots: usize) {
        for share in 0..slots.div_ceil(SLOTS_PER_SHARE) {
            self.change(share, SlotSet::default(), SlotSet::below(share, slots));
        }
    }

    pub(crate) fn change(&self, share: usize, removed: SlotSet, added: SlotSet) {
        let mut shares = self.0.lock();
        match shares.get(&share).copied().unwrap_or_default().without(removed).with(added) {
            set if set.is_empty() => shares.remove(&share),
            set => shares.insert(share, set),
        };
    }

    /// The first share from this one on that has any slot here.
    pub(crate) fn first_from(&self, share: usize) -> Option<(usize, SlotSet)> {
        self.0.lock().range(share..).next().map(|(&share, &set)| (share, set))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    #[test]
    fn backlog_agrees_with_a_plain_set() {
        let mut random = fastrand::Rng::with_seed(1);
        for slots in [0, 1, 63, 64, 65, SLOTS_PER_SHARE, SLOTS_PER_SHARE + 1] {
            let (backlog, mut model) = (Backlog::default(), BTreeSet::from_iter(0..slots));
            backlog.insert_first(slots);
            for _ in 0..300 {
                let shares = std::iter::successors(backlog.first_from(0), |(share, set)| {
                    assert!(!set.is_empty());
                    backlog.first_from(share + 1)
                });
                assert!(shares.flat_map(|(share, set)| set.slots(share)).eq(model.iter().copied()));

                let (slot, is_in) =
                    (random.usize(..3) * SLOTS_PER_SHARE + random.usize(..2), random.bool());
                let [mut removed, mut added] = [SlotSet::default(); 2];
                removed.set(slot, true);
                added.set(slot, is_in);
                backlog.change(slot / SLOTS_PER_SHARE, removed, added);
                if is_in {
                    model.insert(slot)
                } else {
                    model.remove(&slot)
                };
            }
        }
    }
}
