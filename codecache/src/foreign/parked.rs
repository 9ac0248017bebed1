//! The pointers that each parked stack held when it was last walked.
//!
//! A summary names bodies, and so cannot name a range that is handed over later. These are bare addresses instead,
//! whatever lay at them then. A new range looks for the ones that point into it, and no stack is read again (rule 28).

use foldhash::fast::FixedState;
use stackwalk::StackId;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;

#[derive(Default)]
pub(super) struct Parked {
    /// By slot: the stack, and its pointers in order.
    stacks: HashMap<usize, (StackId, Box<[usize]>), FixedState>,
    /// How many stacks have each pointer.
    counts: BTreeMap<usize, u32>,
}

/// What has become of a pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Change {
    /// One stack has it, where none had.
    Gained,
    /// No stack has it any more.
    Lost,
}

impl Parked {
    /// The distinct pointers among `addresses`.
    pub(super) fn within(&self, addresses: RangeInclusive<usize>) -> impl Iterator<Item = usize> {
        self.counts.range(addresses).map(|(&pointer, _)| pointer)
    }

    /// Whether what is known of the slot of `current` is about an earlier stack.
    pub(super) fn is_superseded_by(&self, current: StackId) -> bool {
        self.stacks.get(&current.slot()).is_some_and(|&(known, _)| known != current)
    }

    /// Replaces what is known of the slot of `stack` with `pointers`, which are sorted and distinct.
    pub(super) fn set(
        &mut self,
        stack: StackId,
        pointers: &[usize],
        mut changed: impl FnMut(usize, Change),
    ) {
        let old = match pointers {
            [] => self.stacks.remove(&stack.slot()),
            _ => self.stacks.insert(stack.slot(), (stack, pointers.into())),
        };
        let old = old.map(|(_, pointers)| pointers).unwrap_or_default();
        for pointer in only_in(pointers, &old) {
            let count = self.counts.entry(pointer).or_default();
            *count += 1;
            if *count == 1 {
                changed(pointer, Change::Gained);
            }
        }
        for pointer in only_in(&old, pointers) {
            if let Entry::Occupied(count) = self.counts.entry(pointer).and_modify(|it| *it -= 1)
                && *count.get() == 0
            {
                count.remove();
                changed(pointer, Change::Lost);
            }
        }
        if self.stacks.len() < self.stacks.capacity() / 8 {
            self.stacks.shrink_to(2 * self.stacks.len());
        }
    }
}

/// Both are sorted.
fn only_in(these: &[usize], others: &[usize]) -> impl Iterator<Item = usize> {
    these.iter().copied().filter(|it| others.binary_search(it).is_err())
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    #[test]
    fn changes_add_up_to_the_pointers_that_some_stack_has() {
        let (mut parked, mut told, mut model) =
            (Parked::default(), BTreeSet::new(), [const { Vec::new() }; 4]);
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let slot = random.usize(..model.len());
            model[slot] = Vec::from_iter((0..8).filter(|_| random.u8(..5) == 0));
            parked.set(
                StackId::from_bits(slot as u64),
                &model[slot],
                |pointer, change| match change {
                    Change::Gained => assert!(told.insert(pointer)),
                    Change::Lost => assert!(told.remove(&pointer)),
                },
            );
            assert_eq!(told, BTreeSet::from_iter(model.concat()));
            assert!(parked.within(0..=8).eq(told.iter().copied()));
            assert_eq!(parked.stacks.len(), model.iter().filter(|it| !it.is_empty()).count());
        }
    }

    #[test]
    fn only_a_later_stack_in_the_same_slot_supersedes_one() {
        let mut parked = Parked::default();
        parked.set(StackId::from_bits(3), &[8], |_, _| ());
        let ids = [3, 4, 1 << 32 | 3].map(StackId::from_bits);
        assert_eq!(ids.map(|it| parked.is_superseded_by(it)), [false, false, true]);
    }

    #[test]
    fn table_shrinks_with_its_stacks_but_not_at_every_step() {
        let (mut parked, mut shrinkings) = (Parked::default(), 0);
        (0..1000).for_each(|slot| parked.set(StackId::from_bits(slot), &[8], |_, _| ()));
        for slot in 0..990 {
            let before = parked.stacks.capacity();
            parked.set(StackId::from_bits(slot), &[], |_, _| ());
            // A removal may leave a tombstone, which costs one place.
            if parked.stacks.capacity() < before - 1 {
                assert!(
                    parked.stacks.len() < before / 8
                        && parked.stacks.capacity() >= 2 * parked.stacks.len()
                );
                shrinkings += 1;
            }
        }
        assert!((1..=4).contains(&shrinkings) && parked.stacks.capacity() < 100, "{shrinkings}");
    }
}
