//! The names of carriers, stacks and walks.

use crate::sync::scaled;
use std::fmt;

/// How many stacks one registry can hold at once, its carriers' own included.
pub const MAX_STACKS: usize = scaled(1 << 25, 12);

/// Numbers the carriers of a registry in the order they attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CarrierId(pub u64);

impl fmt::Display for CarrierId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "carrier {}", self.0)
    }
}

/// Numbers the walks of a registry, from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Epoch(pub(crate) u64);

/// Names one life of a stack, from its first frame to its last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StackId {
    pub(crate) slot: u32,
    pub(crate) generation: u32,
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
    #[inline]
    pub fn to_bits(self) -> u64 {
        u64::from(self.generation) << 32 | u64::from(self.slot)
    }

    /// The inverse of [`to_bits`](Self::to_bits).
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
