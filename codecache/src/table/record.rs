//! Bodies: their names, and the ledger's record of each.

use super::recency::Rank;
use crate::code::EntryState;
use crate::space::Extent;
use stackwalk::CodeAddr;
use std::any::Any;
use std::fmt;
use std::num::NonZeroU64;
use std::sync::Arc;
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

/// Numbers cycles from 1. Zero is the time before the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CycleNumber(pub(crate) u64);

pub(crate) type Attachment = Box<dyn Any + Send>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Life {
    /// A [`Region`](crate::Region) is still writing it.
    Reserved,
    /// Its entry leads to it.
    Current,
    /// No entry leads to it. It is a candidate in every cycle later than `after`.
    Retired { after: CycleNumber },
    /// A cycle is freeing it. It can gain no pin and no caller.
    Condemned,
}

pub(crate) struct BodyRecord {
    pub(crate) id: BodyId,
    pub(crate) extent: Extent,
    pub(crate) life: Life,
    /// The entry that it was published under.
    pub(crate) entry: Option<Arc<EntryState>>,
    /// How many distinct summaries hold it.
    pub(crate) summaries: u32,
    pub(crate) pins: usize,
    /// How many bodies have it among their `callees`.
    pub(crate) callers: u32,
    pub(crate) callees: Vec<BodySlot>,
    /// The entries whose cells its code loads.
    pub(crate) calls_through: Vec<Arc<EntryState>>,
    /// The last cycle that found it on a running stack, or during which a pin let go of it.
    pub(crate) used_in: CycleNumber,
    /// Whether it is on the ledger's list of suspects.
    pub(crate) suspected: bool,
    /// Its place in the order of eviction, while it is current and evictable.
    pub(crate) rank: Option<Rank>,
    pub(crate) attachments: Vec<Attachment>,
}

impl BodyRecord {
    pub(crate) fn reserved(id: BodyId, extent: Extent) -> Self {
        Self {
            id,
            extent,
            life: Life::Reserved,
            entry: None,
            summaries: 0,
            pins: 0,
            callers: 0,
            callees: Vec::new(),
            calls_through: Vec::new(),
            used_in: CycleNumber::default(),
            suspected: false,
            rank: None,
            attachments: Vec::new(),
        }
    }

    /// Whether something holds it that will say when it lets go.
    pub(crate) fn is_held(&self) -> bool {
        self.summaries > 0 || self.pins > 0
    }

    /// Whether only another body's direct call could save it from `cycle`.
    pub(crate) fn is_unrooted(&self, cycle: CycleNumber) -> bool {
        matches!(self.life, Life::Retired { after } if after < cycle)
            && self.used_in < cycle
            && !self.is_held()
    }
}
