//! The ledger's record of one body.

use super::cell::EntryState;
use super::sweep::List;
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

/// A slot or none, in four bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct Link(u32);

impl Link {
    pub(super) fn to(slot: Option<BodySlot>) -> Self {
        Self(slot.map_or(0, |slot| slot.0 + 1))
    }

    pub(super) fn get(self) -> Option<BodySlot> {
        self.0.checked_sub(1).map(BodySlot)
    }
}

/// What every body has. The rest lies in its extras, or in other tables.
pub(crate) struct BodyRecord {
    pub(crate) id: BodyId,
    offset: usize,
    size: u32,
    pub(crate) life: Life,
    /// The list of suspects that it is on, until a sweep examines it there.
    pub(super) listed_on: Option<List>,
    /// The entry that it was published under.
    pub(crate) entry: Option<Arc<EntryState>>,
    /// Its neighbours among that entry's versions.
    pub(super) older: Link,
    pub(super) newer: Link,
    /// The last cycle to have begun when it was retired or invalidated.
    pub(super) retired_in: CycleNumber,
    pub(super) extras: Option<Box<Extras>>,
}

const _: () = assert!(size_of::<BodyRecord>() == 64, "each body pays for every byte");

/// What a body has only once it has been found on a stack, held, called directly, or given something to keep.
pub(crate) struct Extras {
    pub(crate) holders: Holders,
    /// How many direct calls lead to it.
    pub(super) calls: u32,
    /// The last cycle that found it on a running stack, or during which a holder let go of it.
    pub(super) used_in: CycleNumber,
    /// The last cycle during which a pin, a site, the heap or an examined call was known to have its address.
    pub(super) exposed_in: Option<CycleNumber>,
    /// The last cycle that found it in a frame that could land, and made no summary of that.
    pub(super) parked_in: CycleNumber,
    /// Where its frames are sent, once it is invalidated.
    pub(super) pads: Link,
    pub(super) attachments: Vec<Attachment>,
}

impl Extras {
    pub(super) const NONE: Self = Self {
        holders: Holders { summaries: 0, landable_summaries: 0, blocked_summaries: 0, pins: 0 },
        calls: 0,
        used_in: CycleNumber(0),
        exposed_in: None,
        parked_in: CycleNumber(0),
        pads: Link(0),
        attachments: Vec::new(),
    };
}

/// How many there are of each kind of holder that says when it lets go.
#[derive(Clone, Copy)]
pub(crate) struct Holders {
    /// The distinct summaries that need its code, and those that have frames that could land.
    pub(super) summaries: u32,
    pub(super) landable_summaries: u32,
    /// Those that have frames that land only as their thread wakes.
    pub(super) blocked_summaries: u32,
    pub(crate) pins: usize,
}

/// What a holder needs of a body. Each includes the one before.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    Nothing,
    /// Its code, or else the pads that invalidating it makes.
    CodeOrPads,
    /// Its code in place, though an invalidated body's would not run.
    Code,
    ToRun,
}

impl Holders {
    /// The most that any of them needs. This alone says what each kind of holder means.
    #[inline]
    fn need(self) -> Need {
        let Self { summaries, landable_summaries, blocked_summaries, pins } = self;
        if summaries > 0 || pins > 0 {
            Need::ToRun
        } else if blocked_summaries > 0 {
            Need::Code
        } else if landable_summaries > 0 {
            Need::CodeOrPads
        } else {
            Need::Nothing
        }
    }

    pub(super) fn summaries_mut(&mut self, kind: UseKind) -> &mut u32 {
        match kind {
            UseKind::Runs => &mut self.summaries,
            UseKind::Lands => &mut self.landable_summaries,
            UseKind::LandsOnWaking => &mut self.blocked_summaries,
        }
    }
}

impl BodyRecord {
    pub(super) fn reserved(id: BodyId, extent: Extent) -> Self {
        Self {
            id,
            offset: extent.offset,
            size: extent.size as u32,
            life: Life::Reserved,
            listed_on: None,
            entry: None,
            older: Link::default(),
            newer: Link::default(),
            retired_in: CycleNumber::default(),
            extras: None,
        }
    }

    #[inline]
    pub(crate) fn extent(&self) -> Extent {
        Extent { offset: self.offset, size: self.size as usize }
    }

    pub(super) fn set_extent(&mut self, extent: Extent) {
        (self.offset, self.size) = (extent.offset, extent.size as u32);
    }

    #[inline]
    pub(crate) fn extras(&self) -> &Extras {
        const NONE: &Extras = &Extras::NONE;
        self.extras.as_deref().unwrap_or(NONE)
    }

    #[inline]
    fn need(&self) -> Need {
        self.extras().holders.need()
    }

    /// Whether only dropping its entry retires it.
    pub(crate) fn is_permanent(&self) -> bool {
        self.entry.as_ref().is_some_and(|entry| entry.permanent)
    }

    /// Whether something holds it that will say when it lets go.
    pub(super) fn is_held(&self) -> bool {
        self.need() >= if self.life == Life::Invalidated { Need::Code } else { Need::CodeOrPads }
    }

    /// Of an invalidated body that `cycle` has marked: whether anything but a direct call may lead into it.
    pub(crate) fn may_run_again(&self, cycle: CycleNumber) -> bool {
        !self.is_candidate(cycle) || self.need() == Need::ToRun || self.extras().used_in >= cycle
    }

    /// Whether it was retired before `cycle` began.
    pub(crate) fn is_candidate(&self, cycle: CycleNumber) -> bool {
        self.life.is_collectable() && self.retired_in < cycle
    }

    /// Whether only another body's direct call could have reached it since `cycle` began.
    pub(crate) fn is_unrooted(&self, cycle: CycleNumber) -> bool {
        let &Extras { used_in, parked_in, .. } = self.extras();
        self.is_candidate(cycle) && used_in.max(parked_in) < cycle && !self.is_held()
    }

    /// Whether a frame that could land has been found in it, by a summary or since `cycle` began.
    pub(super) fn has_landable_frames(&self, cycle: CycleNumber) -> bool {
        self.extras().holders.landable_summaries > 0 || self.extras().parked_in >= cycle
    }

    /// Whether it has any other holder, or has been marked since `cycle` began.
    pub(super) fn is_in_use(&self, cycle: CycleNumber) -> bool {
        self.need() >= Need::Code || self.extras().used_in >= cycle
    }
}
