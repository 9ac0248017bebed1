//! How several users each keep their own record of what is dirty, while a mount sets one flag.
//!
//! Only one walk is open at a time. So whoever clears a stack's flag adds that stack to the *backlog* of
//! every other user, and a user's walk visits its backlog along with the flagged stacks (rule 18).

use crate::sync::plain::Mutex;
use std::collections::BTreeMap;

const SLOTS_PER_WORD: usize = u64::BITS as usize;

/// A sparse bitmap of slots. Walks take turns at it, so the lock orders nothing and loom does not see it.
#[derive(Debug, Default)]
pub(crate) struct Backlog(Mutex<BTreeMap<usize, u64>>);

impl Backlog {
    pub(crate) fn insert_first(&self, slots: usize) {
        let mut words = self.0.lock();
        for index in 0..slots.div_ceil(SLOTS_PER_WORD) {
            let beyond = ((index + 1) * SLOTS_PER_WORD).saturating_sub(slots);
            *words.entry(index).or_default() |= u64::MAX >> beyond;
        }
    }

    pub(crate) fn insert(&self, slot: usize) {
        *self.0.lock().entry(slot / SLOTS_PER_WORD).or_default() |= 1 << (slot % SLOTS_PER_WORD);
    }

    pub(crate) fn remove(&self, slot: usize) {
        let (mut words, index) = (self.0.lock(), slot / SLOTS_PER_WORD);
        let Some(word) = words.get_mut(&index) else { return };
        *word &= !(1 << (slot % SLOTS_PER_WORD));
        if *word == 0 {
            words.remove(&index);
        }
    }

    pub(crate) fn first_from(&self, slot: usize) -> Option<usize> {
        self.0.lock().range(slot / SLOTS_PER_WORD..).find_map(|(&index, &word)| {
            let first = index * SLOTS_PER_WORD;
            let rest = word & u64::MAX << slot.saturating_sub(first);
            (rest != 0).then(|| first + rest.trailing_zeros() as usize)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    #[test]
    fn backlog_agrees_with_a_plain_set() {
        let mut random = fastrand::Rng::with_seed(1);
        for slots in [0, 1, 63, 64, 65, 200] {
            let (backlog, mut model) = (Backlog::default(), BTreeSet::from_iter(0..slots));
            backlog.insert_first(slots);
            for _ in 0..2000 {
                let slot = random.usize(..300);
                assert_eq!(backlog.first_from(slot), model.range(slot..).next().copied());
                match random.u8(..8) {
                    0 => _ = (backlog.insert(slot), model.insert(slot)),
                    _ => _ = (backlog.remove(slot), model.remove(&slot)),
                }
                assert!(backlog.0.lock().values().all(|&word| word != 0));
            }
        }
    }
}
