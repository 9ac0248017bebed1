//! The ledger's record of one body.

use super::cell::EntryState;
use super::recency::Rank;
use crate::body::{BodyId, BodySlot};
use crate::sites::Sites;
use crate::space::Extent;
use stackwalk::Diversion;
use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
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
    /// Its code has been freed, but summaries still name it, in place of its pads.
    Evacuated,
}

/// A body, as a stack has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Use {
    pub(crate) body: BodySlot,
    /// Whether it is a frame that could go on at the body's landing.
    pub(crate) can_land: bool,
}

/// What only a body with sites has.
pub(crate) struct SiteData {
    pub(crate) sites: Arc<Sites>,
    /// They go with the pads, once there are any.
    pub(crate) attachments: Vec<Attachment>,
    /// That of pads.
    pub(crate) diversion: Option<Diversion>,
}

pub(super) struct BodyRecord {
    pub(super) id: BodyId,
    pub(super) extent: Extent,
    pub(super) life: Life,
    /// The entry that it was published under.
    pub(super) entry: Option<Arc<EntryState>>,
    /// Its neighbours among that entry's bodies.
    pub(super) older: Option<BodySlot>,
    pub(super) newer: Option<BodySlot>,
    /// How many distinct summaries need its code, and how many have frames that could land.
    pub(super) summaries: u32,
    pub(super) landable_summaries: u32,
    pub(super) pins: usize,
    pub(super) callers: BTreeSet<BodySlot>,
    /// With how many calls it makes to each.
    pub(super) callees: BTreeMap<BodySlot, u32>,
    /// The entries whose cells its code loads.
    pub(super) calls_through: Vec<Arc<EntryState>>,
    /// The last cycle that found it on a running stack, or during which a pin let go of it.
    pub(super) used_in: CycleNumber,
    /// The last cycle that stopped the world and found it in a parked frame that could land.
    pub(super) parked_in: CycleNumber,
    /// Set from when its invalidation begins.
    pub(super) awaits_pads: bool,
    pub(super) is_invalidated: bool,
    /// Where its frames are sent, once it is invalidated.
    pub(super) pads: Option<BodySlot>,
    pub(super) site_data: Option<Box<SiteData>>,
    /// Whether it is on the ledger's list of suspects.
    pub(super) suspected: bool,
    /// Its place in the order of eviction, while it may be evicted.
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
            older: None,
            newer: None,
            summaries: 0,
            landable_summaries: 0,
            pins: 0,
            callers: BTreeSet::new(),
            callees: BTreeMap::new(),
            calls_through: Vec::new(),
            used_in: CycleNumber::default(),
            parked_in: CycleNumber::default(),
            awaits_pads: false,
            is_invalidated: false,
            pads: None,
            site_data: None,
            suspected: false,
            rank: None,
            attachments: Vec::new(),
        }
    }

    /// Whether something holds it that will say when it lets go.
    pub(super) fn is_held(&self) -> bool {
        self.summaries > 0 || self.pins > 0 || self.landable_summaries > 0 && !self.is_invalidated
    }

    /// Whether only another body's direct call could save it from `cycle`.
    pub(super) fn is_unrooted(&self, cycle: CycleNumber) -> bool {
        matches!(self.life, Life::Retired { after } if after < cycle)
            && self.used_in.max(self.parked_in) < cycle
            && !self.is_held()
    }
}
