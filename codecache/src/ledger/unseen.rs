//! What is kept for a call that asks nothing, whose frames no walk reads (rule 27).
//!
//! Such a call keeps the body that it entered, and so all that this calls directly. Beyond those it can have reached
//! only a body that was *exposed* while it was open: whose address could be had from a cell, a site, a pin or the heap.

use super::{BodyRecord, CycleNumber, EntryState, Ledger};
use crate::body::BodySlot;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Release;

/// Says whether a body's address has been stored in the heap since that was last asked.
pub(super) type WasStored<'a> = &'a dyn Fn(BodySlot) -> bool;

/// Calls are dated by walks, and bodies by cycles. A call's *horizon* ties those together: it is the last cycle in which
/// the call had yet to open.
#[derive(Default)]
pub(super) struct Unseen {
    /// By their dates, the horizons of the calls that this cycle has been told of.
    present: BTreeMap<u64, CycleNumber>,
    /// The same, for the last cycle that accounted for every stack.
    earlier: BTreeMap<u64, CycleNumber>,
    /// That cycle, which is the horizon of any other call.
    last_marked: CycleNumber,
    /// The oldest horizon of that cycle's calls, if it had any.
    oldest_horizon: Option<CycleNumber>,
    /// Whether any body has ever been exposed.
    is_any_exposed: bool,
}

impl Unseen {
    pub(super) fn begin_cycle(&mut self) {
        self.present.clear();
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
        self.expose_until_now(slot);
        self.mark_used(slot);
    }

    fn expose_until_now(&mut self, slot: BodySlot) {
        self.unseen.is_any_exposed = true;
        self.extras_mut(slot).exposed_in = Some(self.cycle);
    }

    /// Has the suspects that `was_exposed` picks count as exposed until now. Only an unseen call keeps them for that.
    pub(crate) fn expose_suspects(&mut self, was_exposed: impl Fn(BodySlot) -> bool) {
        let found = self.suspects().filter(|&id| self.find(id).is_some() && was_exposed(id.slot));
        Vec::from_iter(found).into_iter().for_each(|id| self.expose_until_now(id.slot));
    }

    pub(crate) fn is_any_exposed(&self) -> bool {
        self.unseen.is_any_exposed
    }

    pub(crate) fn note_unseen_call(&mut self, date: u64) {
        self.unseen.present.insert(date, self.horizon_of(date));
    }

    /// Whether an unseen call of this date may be inside `body`.
    pub(crate) fn may_have_entered(&self, date: u64, body: &BodyRecord) -> bool {
        body.was_exposed_since(self.horizon_of(date))
    }

    fn horizon_of(&self, date: u64) -> CycleNumber {
        self.unseen.earlier.get(&date).copied().unwrap_or(self.unseen.last_marked)
    }

    /// Comes once every stack has been accounted for. A body that it keeps stays a suspect, so the next looks again.
    pub(crate) fn keep_for_unseen_calls(&mut self) {
        let Unseen { present, earlier, last_marked, oldest_horizon, .. } = &mut self.unseen;
        (*earlier, *last_marked) = (std::mem::take(present), self.cycle);
        stackwalk::plant!(ForgetUnseenCall => return);
        *oldest_horizon = earlier.values().min().copied();
        let Some(horizon) = *oldest_horizon else { return };
        let is_kept = |id| self.find(id).is_some_and(|body| body.was_exposed_since(horizon));
        for id in Vec::from_iter(self.suspects().filter(|&id| is_kept(id))) {
            self.mark_used(id.slot);
        }
    }

    /// The same, for each body that the sweep comes to. One that only its callers have kept was no suspect as marking
    /// ended, yet they may have stored its address in the heap.
    #[inline]
    pub(super) fn keep_if_entered(&mut self, slot: BodySlot, was_stored: WasStored<'_>) {
        stackwalk::plant!(SweepPastUnseenCall => return);
        let Some(horizon) = self.unseen.oldest_horizon else { return };
        if self.body(slot).is_unrooted(self.cycle) {
            if was_stored(slot) {
                self.expose_until_now(slot);
            }
            if self.body(slot).was_exposed_since(horizon) {
                self.mark_used(slot);
            }
        }
    }
}

impl BodyRecord {
    fn was_exposed_since(&self, cycle: CycleNumber) -> bool {
        self.extras().exposed_in >= Some(cycle)
            || self.retired_in >= cycle && self.entry.as_ref().is_some_and(|it| it.is_exposed())
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::body::CacheId;
    use crate::space::Extent;

    fn with_a_suspect() -> (Ledger, BodySlot) {
        let mut ledger = Ledger::new(CacheId::fresh(), stackwalk::CodeAddr(0));
        let body = ledger.add(Extent { offset: 0, size: 64 });
        ledger.install(body.slot, None, Vec::new());
        assert!(ledger.retire(body));
        assert_eq!(ledger.counts.since_last_cycle.retired_bytes, 64);
        (ledger, body.slot)
    }

    #[test]
    fn suspect_that_was_in_the_heap_may_have_been_entered_by_a_call_that_is_open() {
        for was_stored in [false, true] {
            let (mut ledger, slot) = with_a_suspect();
            ledger.begin_cycle(true);
            ledger.expose_suspects(|_| was_stored);
            assert_eq!(
                [ledger.is_any_exposed(), ledger.may_have_entered(1, ledger.body(slot))],
                [was_stored; 2]
            );
        }
    }

    #[test]
    fn call_that_only_an_abandoned_cycle_was_told_of_keeps_nothing() {
        for is_abandoned in [false, true] {
            let (mut ledger, slot) = with_a_suspect();
            ledger.begin_cycle(true);
            ledger.expose_suspects(|_| true);
            ledger.note_unseen_call(1);
            if is_abandoned {
                ledger.begin_cycle(true);
            }
            ledger.keep_for_unseen_calls();
            assert_eq!(ledger.body(slot).is_unrooted(ledger.cycle()), is_abandoned);
        }
    }
}
