//! The ledger's record of one body.

use super::cell::EntryState;
use crate::body::{BodyId, BodySlot};
use crate::space::Extent;
use std::any::Any;
use std::sync::Arc;

/// Numbers cycles from 1. Zero is the time before the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CycleNumber(pub(crate) u64);

pub(crate) type Attachment = Box<dyn Any + Send>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Life {
    /// It is still being written.
    Reserved,
    /// It is published, and its entry, if it has one, leads to it.
    Current,
    /// It is current, but its entry leads to the fallback until a call revives it.
    Cold,
    /// No new call reaches it, but through a pin or a direct caller.
    Retired,
    /// It is retired, can gain no pin and no caller, and is not kept by a frame that can land.
    Invalidated,
    /// It is where the frames of an invalidated body return to.
    Pads,
    /// It was never published, but another body still names it.
    Abandoned,
    /// A cycle is freeing it.
    Condemned,
    /// Its code has been freed, but summaries still name it, in place of its pads.
    Evacuated,
}

impl Life {
    pub(crate) fn is_current(self) -> bool {
        matches!(self, Self::Current | Self::Cold)
    }

    pub(crate) fn is_published(self) -> bool {
        self.is_current() || matches!(self, Self::Retired | Self::Invalidated)
    }

    /// Whether a cycle frees it once nothing reaches it.
    pub(crate) fn is_collectable(self) -> bool {
        matches!(self, Self::Retired | Self::Invalidated | Self::Pads | Self::Abandoned)
    }
}

/// A body, as a stack has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Use {
    pub(crate) body: BodySlot,
    pub(crate) kind: UseKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum UseKind {
    Runs,
    /// A parked frame that could go on at the body's landing.
    Lands,
    /// The same, but its thread is blocked and may be taking a backtrace, for which the body must stay.
    LandsOnWaking,
}

/// What few bodies have lies in other tables, so that this stays small.
pub(crate) struct BodyRecord {
    pub(crate) id: BodyId,
    pub(crate) extent: Extent,
    pub(crate) life: Life,
    /// The entry that it was published under.
    pub(crate) entry: Option<Arc<EntryState>>,
    /// Its neighbours among that entry's versions.
    pub(super) older: Option<BodySlot>,
    pub(super) newer: Option<BodySlot>,
    /// How many distinct summaries need its code, and how many have frames that could land.
    pub(super) summaries: u32,
    pub(super) landable_summaries: u32,
    /// How many have frames that land only as their thread wakes.
    pub(super) blocked_summaries: u32,
    pub(crate) pins: usize,
    /// How many direct calls lead to it.
    pub(super) calls: u32,
    /// The last cycle to have begun when it was retired or invalidated.
    pub(super) retired_in: CycleNumber,
    /// The last cycle that found it on a running stack, or during which a holder let go of it.
    pub(super) used_in: CycleNumber,
    /// The last cycle during which a pin, a site, the heap or an examined call was known to have its address.
    pub(super) exposed_in: Option<CycleNumber>,
    /// The last cycle that found it in a frame that could land, and made no summary of that.
    pub(super) parked_in: CycleNumber,
    /// The number of the last list of suspects that it was put on.
    pub(super) listed_on: u64,
    /// Where its frames are sent, once it is invalidated.
    pub(super) pads: Option<BodySlot>,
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
            blocked_summaries: 0,
            pins: 0,
            calls: 0,
            retired_in: CycleNumber::default(),
            used_in: CycleNumber::default(),
            exposed_in: None,
            parked_in: CycleNumber::default(),
            listed_on: 0,
            pads: None,
            attachments: Vec::new(),
        }
    }

    /// Whether only dropping its entry retires it.
    pub(crate) fn is_permanent(&self) -> bool {
        self.entry.as_ref().is_some_and(|entry| entry.permanent)
    }

    /// Whether something holds it that will say when it lets go.
    pub(super) fn is_held(&self) -> bool {
        let frames_stay = self.life != Life::Invalidated;
        self.summaries > 0
            || self.blocked_summaries > 0
            || self.pins > 0
            || self.landable_summaries > 0 && frames_stay
    }

    pub(super) fn summaries_mut(&mut self, kind: UseKind) -> &mut u32 {
        match kind {
            UseKind::Runs => &mut self.summaries,
            UseKind::Lands => &mut self.landable_summaries,
            UseKind::LandsOnWaking => &mut self.blocked_summaries,
        }
    }

    /// Of an invalidated body that `cycle` has marked: whether anything but a direct call may lead into it.
    pub(crate) fn may_run_again(&self, cycle: CycleNumber) -> bool {
        !self.is_candidate(cycle) || self.summaries > 0 || self.pins > 0 || self.used_in >= cycle
    }

    /// Whether it was retired before `cycle` began.
    pub(crate) fn is_candidate(&self, cycle: CycleNumber) -> bool {
        self.life.is_collectable() && self.retired_in < cycle
    }

    /// Whether only another body's direct call could have reached it since `cycle` began.
    pub(crate) fn is_unrooted(&self, cycle: CycleNumber) -> bool {
        self.is_candidate(cycle) && self.used_in.max(self.parked_in) < cycle && !self.is_held()
    }

    /// Whether `cycle` has found it in a parked frame that could land.
    pub(crate) fn has_landable_frames(&self, cycle: CycleNumber) -> bool {
        self.landable_summaries > 0 || self.parked_in == cycle
    }

    /// Whether `cycle` has found any other use of it.
    pub(crate) fn is_in_use(&self, cycle: CycleNumber) -> bool {
        self.summaries > 0 || self.blocked_summaries > 0 || self.pins > 0 || self.used_in == cycle
    }
}
