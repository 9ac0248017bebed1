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

use std::fmt;

const FRAMES: u64 = 1;
const MOUNTED: u64 = 1 << 1;
const CLAIMED: u64 = 1 << 2;
const DIRTY: u64 = 1 << 3;
const FLAG_BITS: u32 = 4;
const GENERATION: u64 = 1 << 32;

/// Names one life of a stack, from its first frame to its last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StackId {
    slot: u32,
    generation: u32,
}

impl StackId {
    /// A small dense number, reused by later stacks: an index for side tables.
    pub fn slot(self) -> usize {
        self.slot as usize
    }

    /// Tells apart the stacks that have had this [`slot`](Self::slot). It wraps.
    pub fn generation(self) -> u32 {
        self.generation
    }

    /// The id as one word, to keep in an atomic.
    #[doc(hidden)]
    #[inline]
    pub fn to_bits(self) -> u64 {
        u64::from(self.generation) << 32 | u64::from(self.slot)
    }

    /// The inverse of [`to_bits`](Self::to_bits).
    #[doc(hidden)]
    #[inline]
    pub fn from_bits(bits: u64) -> Self {
        Self { slot: bits as u32, generation: (bits >> 32) as u32 }
    }
}

impl fmt::Display for StackId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stack {}.{}", self.slot, self.generation)
    }
}

impl fmt::Debug for StackId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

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
