//! Segments: the runs of slots into which a pass is divided among threads.

use crate::sync::scaled;

pub(super) const SLOTS_PER_LEAF: usize = scaled(64, 2);
/// A cache line of the dirty bitmap, so that two walkers do not write to one.
pub(super) const LEAVES_PER_SEGMENT: usize = scaled(8, 1);
pub(crate) const SLOTS_PER_SEGMENT: usize = SLOTS_PER_LEAF * LEAVES_PER_SEGMENT;

/// Some of the slots of one segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SlotSet(pub(super) [u64; LEAVES_PER_SEGMENT]);

impl SlotSet {
    /// Those of `segment` that lie below `end`.
    pub(crate) fn below(segment: usize, end: usize) -> Self {
        Self(std::array::from_fn(|leaf| {
            let first = segment * SLOTS_PER_SEGMENT + leaf * SLOTS_PER_LEAF;
            let count = end.saturating_sub(first).min(SLOTS_PER_LEAF);
            u64::MAX.unbounded_shr(u64::BITS - count as u32)
        }))
    }

    pub(crate) fn is_empty(self) -> bool {
        self == Self::default()
    }

    #[inline]
    pub(crate) fn set(&mut self, slot: usize, is_in: bool) {
        let (leaf, bit) = (slot % SLOTS_PER_SEGMENT / SLOTS_PER_LEAF, slot % SLOTS_PER_LEAF);
        self.0[leaf] = self.0[leaf] & !(1 << bit) | u64::from(is_in) << bit;
    }

    pub(crate) fn with(self, other: Self) -> Self {
        Self(std::array::from_fn(|leaf| self.0[leaf] | other.0[leaf]))
    }

    pub(crate) fn without(self, other: Self) -> Self {
        Self(std::array::from_fn(|leaf| self.0[leaf] & !other.0[leaf]))
    }

    pub(crate) fn within(self, other: Self) -> Self {
        Self(std::array::from_fn(|leaf| self.0[leaf] & other.0[leaf]))
    }

    /// Its slots in order, given which segment it is of.
    pub(crate) fn slots(self, segment: usize) -> Slots {
        Slots { set: self, first: segment * SLOTS_PER_SEGMENT, leaf: 0 }
    }
}

#[derive(Default)]
pub(crate) struct Slots {
    set: SlotSet,
    first: usize,
    leaf: usize,
}

impl Iterator for Slots {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        loop {
            let bits = self.set.0.get_mut(self.leaf)?;
            if *bits != 0 {
                let bit = bits.trailing_zeros() as usize;
                *bits &= *bits - 1;
                return Some(self.first + self.leaf * SLOTS_PER_LEAF + bit);
            }
            self.leaf += 1;
        }
    }
}
