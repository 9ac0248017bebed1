//! The names of bodies.

use stackwalk::CodeAddr;
use std::fmt;
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Names one body of one cache. No other body ever has it (rule 12), and another cache takes it
/// for one that has been freed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BodyId {
    pub(crate) serial: NonZeroU64,
    pub(crate) slot: BodySlot,
    pub(crate) cache: CacheId,
}

impl BodyId {
    /// Numbers the cache's bodies from 1, in the order they were reserved.
    pub fn serial(self) -> u64 {
        self.serial.get()
    }

    /// For the C API. The first is the serial number.
    #[doc(hidden)]
    pub fn to_words(self) -> [u64; 2] {
        [self.serial(), u64::from(self.cache.0) << 32 | u64::from(self.slot.0)]
    }

    /// Words that no body ever had are taken for one that has been freed.
    #[doc(hidden)]
    pub fn from_words([serial, place]: [u64; 2]) -> Option<Self> {
        let (slot, cache) = (BodySlot(place as u32), CacheId((place >> 32) as u32));
        NonZeroU64::new(serial).map(|serial| Self { serial, slot, cache })
    }
}

impl fmt::Display for BodyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "body {}", self.serial)
    }
}

impl fmt::Debug for BodyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Where a body is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// The body.
    pub body: BodyId,
    /// Its first byte.
    pub start: CodeAddr,
    /// Its length in bytes.
    pub len: usize,
    /// The word given to [`Region::tag`](crate::Region::tag), or zero.
    pub tag: u64,
}

/// A body's place in the ledger and the index. It is reused, so only a holder that keeps the body
/// alive may store one bare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct BodySlot(pub(crate) u32);

/// Tells apart the caches of a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct CacheId(u32);

impl CacheId {
    pub(crate) fn fresh() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        // Relaxed: the count guards no data.
        Self(MADE.fetch_add(1, Relaxed))
    }
}
