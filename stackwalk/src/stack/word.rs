//! The state word of a stack: who owns it now, and whether it has run since its summary.
//!
//! ```text
//!  63          32 31     4    3        2        1        0
//! +--------------+--------+-------+---------+---------+--------+
//! |  generation  |  slot  | DIRTY | CLAIMED | MOUNTED | FRAMES |
//! +--------------+--------+-------+---------+---------+--------+
//! ```
//!
//! `MOUNTED` and `CLAIMED` each give one thread the stack's memory and the cells of its slot, and
//! are never set together. With neither, a stack that has `FRAMES` is parked.

use crate::id::StackId;

const FRAMES: u64 = 1;
const MOUNTED: u64 = 1 << 1;
const CLAIMED: u64 = 1 << 2;
const DIRTY: u64 = 1 << 3;
const FLAG_BITS: u32 = 4;
const GENERATION: u64 = 1 << 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StackWord(pub(crate) u64);

impl StackWord {
    pub(crate) fn unused(slot: usize) -> Self {
        Self((slot as u64) << FLAG_BITS)
    }

    #[inline]
    pub(crate) fn id(self) -> StackId {
        StackId { slot: self.0 as u32 >> FLAG_BITS, generation: (self.0 / GENERATION) as u32 }
    }

    #[inline]
    pub(crate) fn has_frames(self) -> bool {
        self.0 & FRAMES != 0
    }

    pub(crate) fn is_mounted(self) -> bool {
        self.0 & MOUNTED != 0
    }

    pub(crate) fn is_claimed(self) -> bool {
        self.0 & CLAIMED != 0
    }

    #[inline]
    pub(crate) fn is_dirty(self) -> bool {
        self.0 & DIRTY != 0
    }

    pub(crate) fn claimed(self) -> Self {
        Self(self.0 | CLAIMED)
    }

    pub(crate) fn unclaimed(self) -> Self {
        Self(self.0 & !CLAIMED)
    }

    #[inline]
    pub(crate) fn mounted(self) -> Self {
        Self(self.0 | MOUNTED | FRAMES)
    }

    #[inline]
    pub(crate) fn parked(self) -> Self {
        Self(self.0 & !MOUNTED)
    }

    /// Ends this life of the stack (rule 12).
    #[inline]
    pub(crate) fn finished(self) -> Self {
        Self(self.0.wrapping_add(GENERATION) & !(MOUNTED | FRAMES))
    }

    #[inline]
    pub(crate) fn dirtied(self) -> Self {
        Self(self.0 | DIRTY)
    }

    pub(crate) fn cleaned(self) -> Self {
        Self(self.0 & !DIRTY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_step_changes_only_its_own_flags_and_only_finishing_changes_the_id() {
        let flags = |w: StackWord| [w.has_frames(), w.is_mounted(), w.is_claimed(), w.is_dirty()];
        for bits in 0..1 << FLAG_BITS {
            let word = StackWord(StackWord::unused(5).0 + bits + 7 * GENERATION);
            let [frames, mounted, claimed, dirty] = flags(word);
            assert_eq!(flags(word), [1, 2, 4, 8].map(|bit| bits & bit != 0));
            for (next, expected, generation) in [
                (word.claimed(), [frames, mounted, true, dirty], 7),
                (word.unclaimed(), [frames, mounted, false, dirty], 7),
                (word.mounted(), [true, true, claimed, dirty], 7),
                (word.parked(), [frames, false, claimed, dirty], 7),
                (word.dirtied(), [frames, mounted, claimed, true], 7),
                (word.cleaned(), [frames, mounted, claimed, false], 7),
                (word.finished(), [false, false, claimed, dirty], 8),
            ] {
                assert_eq!((flags(next), next.id()), (expected, StackId { slot: 5, generation }));
            }
        }
    }
}
