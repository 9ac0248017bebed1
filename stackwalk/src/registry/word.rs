//! The state word of a carrier: what a walk wants of it, and who owns its stacks now.
//!
//! | bits | set by | cleared by | meaning |
//! | --- | --- | --- | --- |
//! | `REQUESTED` | the walker | whoever answers | a handshake is owed |
//! | `STOP` | the walker | the walker | block at the next safepoint, and stay blocked |
//! | `YIELD` | anyone | the carrier | the embedder wants a word at the next safepoint |
//! | `BARRIER` | the walker | the walker | a walk is open: claim a stack before mounting it |
//! | `BLOCKED` | the carrier | the carrier | its frames are published and will not change |
//! | `CLAIMED` | the walker | the walker | the walker is reading them: stay blocked |
//! | `MAKE_WAY` | the walker | either | somebody waits for this walk: sleep a little before running on |
//! | `ALL_STACKS`, `TIMED`, epoch | the walker | the walker | which walk is open, and of what kind |
//!
//! Every change is a read-modify-write.

use crate::id::Epoch;

pub(crate) const REQUESTED: u64 = 1;
pub(crate) const STOP: u64 = 1 << 1;
pub(crate) const YIELD: u64 = 1 << 2;
pub(crate) const BARRIER: u64 = 1 << 3;
pub(crate) const BLOCKED: u64 = 1 << 4;
pub(crate) const CLAIMED: u64 = 1 << 5;
pub(crate) const ALL_STACKS: u64 = 1 << 6;
pub(crate) const TIMED: u64 = 1 << 7;
pub(crate) const MAKE_WAY: u64 = 1 << 8;
const EPOCH_SHIFT: u32 = 9;

/// The bits that outlive a walk.
pub(crate) const CARRIERS_OWN: u64 = YIELD | BLOCKED;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CarrierWord(pub(crate) u64);

impl CarrierWord {
    /// What every carrier's word says while walk `epoch` is open.
    pub(crate) fn announcing(epoch: Epoch, flags: u64) -> Self {
        Self(epoch.0 << EPOCH_SHIFT | BARRIER | flags)
    }

    #[inline]
    pub(crate) fn any(self, bits: u64) -> bool {
        self.0 & bits != 0
    }

    pub(crate) fn with(self, bits: u64) -> Self {
        Self(self.0 | bits)
    }

    pub(crate) fn without(self, bits: u64) -> Self {
        Self(self.0 & !bits)
    }

    pub(crate) fn epoch(self) -> Epoch {
        Epoch(self.0 >> EPOCH_SHIFT)
    }
}
