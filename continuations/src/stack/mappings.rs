//! Which of a pool's stacks can be unmapped.
//!
//! Only unmapping gives back a stack's page table. But the kernel keeps neighbouring stacks as one mapping,
//! and unmapping one in the middle splits that. Too many mappings would run into `vm.max_map_count`.

use std::collections::BTreeSet;

/// A sixteenth of the default `vm.max_map_count`.
const MOST_MAPPINGS: usize = 4096;

/// Stacks are known by their base.
#[derive(Default)]
pub(super) struct Mappings {
    stacks: BTreeSet<usize>,
    /// How far apart neighbours are, once there are any.
    stride: usize,
    count: usize,
}

impl Mappings {
    pub(super) fn beside(&self, stack: usize) -> [usize; 2] {
        [stack.wrapping_sub(self.stride), stack + self.stride]
    }

    fn neighbours(&self, stack: usize) -> usize {
        self.beside(stack).iter().filter(|other| self.stacks.contains(other)).count()
    }

    pub(super) fn insert(&mut self, stack: usize, stride: usize) {
        self.stride = stride;
        self.count = self.count + 1 - self.neighbours(stack);
        self.stacks.insert(stack);
    }

    /// Says whether it could, without making a mapping too many.
    pub(super) fn try_remove(&mut self, stack: usize) -> bool {
        // A forked child has no record of the stacks that its parent mapped.
        if !self.stacks.contains(&stack) {
            return true;
        }
        let count = self.count + self.neighbours(stack) - 1;
        let is_allowed = count <= self.count.max(MOST_MAPPINGS);
        if is_allowed {
            self.count = count;
            self.stacks.remove(&stack);
        }
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splits_stop_at_the_limit_and_the_ends_of_an_island_can_always_go() {
        const STACKS: usize = 4 * MOST_MAPPINGS + 1;
        let mut mappings = Mappings::default();
        (1..=STACKS)
            .step_by(2)
            .chain((2..STACKS).step_by(2))
            .for_each(|stack| mappings.insert(stack, 1));
        assert_eq!((mappings.count, mappings.stacks.len()), (1, STACKS));
        let removed = (2..STACKS).step_by(2).filter(|&stack| mappings.try_remove(stack)).count();
        assert_eq!((removed, mappings.count), (MOST_MAPPINGS - 1, MOST_MAPPINGS));
        assert!(mappings.stacks.clone().into_iter().rev().all(|stack| mappings.try_remove(stack)));
        assert_eq!((mappings.count, mappings.stacks.len()), (0, 0));
    }
}
