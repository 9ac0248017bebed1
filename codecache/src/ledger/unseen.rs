//! What is kept for a call whose frames no walk could read (rule 27).
//!
//! Such a call keeps the body that it entered, and so all that this calls directly. Beyond those it can have reached
//! only a body that was *exposed* while it was open: whose address could be had from a cell, a site, a pin or the heap.

use super::{BodyRecord, CycleNumber, EntryState, Ledger};
use crate::body::BodySlot;
use std::sync::atomic::Ordering::Release;

/// Calls are dated by walks, and bodies by cycles. Two points suffice to tie those together.
#[derive(Default)]
pub(super) struct Unseen {
    /// The first and the last date among the calls that this cycle has been told of.
    dates: Option<(u64, u64)>,
    /// Every unseen call has been open, or unexamined, only since this cycle began.
    horizon: CycleNumber,
    /// The same will hold of a later cycle, once no call is left that has this date or an earlier one.
    next: (u64, CycleNumber),
    /// Whether any body has ever been exposed.
    is_any_exposed: bool,
}

impl Unseen {
    pub(super) fn begin_cycle(&mut self) {
        self.dates = None;
    }
}

impl Ledger {
    /// From now on, code may read the cell of `entry` without a call of ours.
    pub(crate) fn expose_cell(&mut self, entry: &EntryState) {
        self.unseen.is_any_exposed = true;
        // Pairs with the Acquire in `EntryState::is_exposed`, whose caller then need not take this lock.
        entry.is_exposed.store(true, Release);
    }

    /// As `mark_used`, for a body whose address could be had until now.
    pub(crate) fn mark_exposed(&mut self, slot: BodySlot) {
        self.unseen.is_any_exposed = true;
        self.body_mut(slot).exposed_in = Some(self.cycle);
        self.mark_used(slot);
    }

    pub(crate) fn is_any_exposed(&self) -> bool {
        self.unseen.is_any_exposed
    }

    pub(crate) fn note_unseen_call(&mut self, date: u64) {
        let (first, last) = self.unseen.dates.unwrap_or((date, date));
        self.unseen.dates = Some((first.min(date), last.max(date)));
    }

    /// Whether an unseen call of this date may be inside `body`.
    pub(crate) fn may_have_entered(&self, date: u64, body: &BodyRecord) -> bool {
        let horizon = self.horizon_of(date);
        let was_exposed = body.exposed_in >= Some(horizon);
        was_exposed
            || body.retired_in >= horizon && body.entry.as_ref().is_some_and(|it| it.is_exposed())
    }

    fn horizon_of(&self, date: u64) -> CycleNumber {
        let Unseen { horizon, next: (last_date, next), .. } = self.unseen;
        if date > last_date { next } else { horizon }
    }

    /// Comes once every stack has been accounted for. A body that it keeps stays a suspect, so the next looks again.
    pub(crate) fn keep_for_unseen_calls(&mut self) {
        let Some((first, last)) = self.unseen.dates else {
            self.unseen.next = (0, self.cycle);
            return;
        };
        stackwalk::plant!(ForgetUnseenCall => return);
        let is_kept = |id| self.find(id).is_some_and(|body| self.may_have_entered(first, body));
        for id in Vec::from_iter(self.suspects().filter(|&id| is_kept(id))) {
            self.mark_used(id.slot);
        }
        if first > self.unseen.next.0 {
            (self.unseen.horizon, self.unseen.next) = (self.unseen.next.1, (last, self.cycle));
        }
    }
}
