//! The ledger's record of one body.

use super::cell::EntryState;
use super::recency::Rank;
use crate::body::{BodyId, BodySlot};
use crate::space::Extent;
use std::any::Any;
use std::sync::Arc;

/// Numbers cycles from 1. Zero is the time before the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CycleNumber(pub(crate) u64);

pub(crate) type Attachment = Box<dyn Any + Send>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Life {
    /// A [`Region`](crate::Region) is still writing it.
    Reserved,
    /// Its entry leads to it.
    Current,
    /// No entry leads to it. It is a candidate in every cycle later than `after`.
    Retired { after: CycleNumber },
    /// A cycle is freeing it. It can gain no pin and no caller.
    Condemned,
}

pub(super) struct BodyRecord {
    pub(super) id: BodyId,
    pub(super) extent: Extent,
    pub(super) life: Life,
    /// The entry that it was published under.
    pub(super) entry: Option<Arc<EntryState>>,
    /// How many distinct summaries hold it.
    pub(super) summaries: u32,
    pub(super) pins: usize,
    /// How many bodies have it among their `callees`.
    pub(super) callers: u32,
    pub(super) callees: Vec<BodySlot>,
    /// The entries whose cells its code loads.
    pub(super) calls_through: Vec<Arc<EntryState>>,
    /// The last cycle that found it on a running stack, or during which a pin let go of it.
    pub(super) used_in: CycleNumber,
    /// Whether it is on the ledger's list of suspects.
    pub(super) suspected: bool,
    /// Its place in the order of eviction, while it is current and evictable.
    pub(super) rank: Option<Rank>,
    pub(super) attachments: Vec<Attachment>,
}

impl BodyRecord {
    pub(super) fn reserved(id: BodyId, extent: Extent) -> Self {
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
    pub(super) fn is_held(&self) -> bool {
        self.summaries > 0 || self.pins > 0
    }

    /// Whether only another body's direct call could save it from `cycle`.
    pub(super) fn is_unrooted(&self, cycle: CycleNumber) -> bool {
        matches!(self.life, Life::Retired { after } if after < cycle)
            && self.used_in < cycle
            && !self.is_held()
    }
}
