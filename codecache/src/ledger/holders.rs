//! What keeps a retired body, beside its callers: pins, summaries and the marks of one cycle.
//!
//! Each holder makes a suspect as it lets go. One whose address a carrier may have taken meanwhile, as from a pin,
//! also marks the body used in this cycle (rule 5).
//!
//! A new kind of holder needs a count in `Holders`, in `record.rs`, and a line in `Holders::need`. It needs a pair of steps
//! beside `pin` and `unpin`, of which the first calls `Sweep::save` and the second `mark_exposed` (rules 5 and 27). Add a
//! `Holder` in `retained.rs`, and its kind in the C API's `inspection.rs`, which would compile without one.

use super::{BodyRecord, Ledger, Life, Use, UseKind};
use crate::body::{BodyId, BodySlot};
use crate::error::Error;

impl Ledger {
    pub(crate) fn pin(&mut self, id: BodyId) -> Result<&BodyRecord, Error> {
        self.find_runnable(id)?;
        self.extras_mut(id.slot).holders.pins += 1;
        self.sweep.save(id.slot);
        Ok(self.body(id.slot))
    }

    pub(crate) fn unpin(&mut self, slot: BodySlot) {
        self.extras_mut(slot).holders.pins -= 1;
        stackwalk::plant!(ForgetReleasedPin => return self.suspect(slot));
        // A stack that this cycle has walked already may have entered the body under the pin.
        self.mark_exposed(slot);
    }

    pub(crate) fn add_summary(&mut self, uses: &[Use]) {
        for &Use { body, kind } in uses {
            let body = self.extras_mut(body);
            *body.holders.summaries_mut(kind) += 1;
            // Such a stack has yet to be diverted, and will then be in the pads.
            if let Some(pads) = body.pads.get().filter(|_| kind == UseKind::Lands) {
                self.extras_mut(pads).holders.summaries += 1;
            }
        }
    }

    pub(crate) fn drop_summary(&mut self, uses: &[Use]) {
        for &Use { body: slot, kind } in uses {
            let (life, body) = (self.body(slot).life, self.extras_mut(slot));
            stackwalk::plant!(OverlookParkedPointers => if *body.holders.summaries_mut(kind) == 0 { continue });
            *body.holders.summaries_mut(kind) -= 1;
            let is_forgotten = life == Life::Evacuated && body.holders.landable_summaries == 0;
            if let Some(pads) = body.pads.get().filter(|_| kind == UseKind::Lands) {
                self.extras_mut(pads).holders.summaries -= 1;
                self.suspect(pads);
            }
            if is_forgotten { self.vacate(slot) } else { self.suspect(slot) }
        }
    }

    /// As `mark_used`, for a frame that could land.
    pub(crate) fn mark_parked(&mut self, slot: BodySlot) {
        self.extras_mut(slot).parked_in = self.cycle;
        self.suspect(slot);
    }

    /// Keeps a body through the present cycle.
    pub(crate) fn mark_used(&mut self, slot: BodySlot) {
        self.extras_mut(slot).used_in = self.cycle;
        self.sweep.save(slot);
        self.suspect(slot);
    }
}

/// What the last whole marking has found. Another thread may have begun a cycle since, which has yet to mark anything.
impl Ledger {
    pub(crate) fn has_landable_frames(&self, slot: BodySlot) -> bool {
        self.body(slot).has_landable_frames(self.marked)
    }

    pub(crate) fn is_in_use(&self, slot: BodySlot) -> bool {
        self.body(slot).is_in_use(self.marked)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::body::CacheId;
    use crate::ledger::record::Link;
    use crate::space::Extent;

    #[test]
    fn marks_stand_until_the_next_cycle_has_finished_marking() {
        let mut ledger = Ledger::new(CacheId::fresh(), stackwalk::CodeAddr(0));
        let [used, parked] = [0, 1].map(|place| ledger.add(Extent::outside(place)).slot);
        let marks = |it: &Ledger| (it.is_in_use(used), it.has_landable_frames(parked));
        ledger.begin_cycle(true);
        ledger.mark_used(used);
        ledger.mark_parked(parked);
        ledger.begin_sweep();
        ledger.begin_cycle(true);
        assert_eq!(marks(&ledger), (true, true));
        ledger.begin_sweep();
        assert_eq!(marks(&ledger), (false, false));
    }

    #[test]
    fn summary_that_is_made_after_an_invalidation_holds_the_pads_only_if_it_will_land() {
        for (kind, holders) in [(UseKind::Lands, 1), (UseKind::Runs, 0)] {
            let mut ledger = Ledger::new(CacheId::fresh(), stackwalk::CodeAddr(0));
            let [body, pads] = [0, 1].map(|place| ledger.add(Extent::outside(place)).slot);
            ledger.extras_mut(body).pads = Link::to(Some(pads));
            ledger.add_summary(&[Use { body, kind }]);
            assert_eq!(ledger.body(pads).extras().holders.summaries, holders);
            ledger.drop_summary(&[Use { body, kind }]);
            assert_eq!(ledger.body(pads).extras().holders.summaries, 0);
        }
    }

    #[test]
    fn slot_of_an_evacuated_body_is_kept_until_its_last_summary_goes() {
        let mut ledger = Ledger::new(CacheId::fresh(), stackwalk::CodeAddr(0));
        let uses = [Use { body: ledger.add(Extent::outside(0)).slot, kind: UseKind::Lands }];
        (0..2).for_each(|_| ledger.add_summary(&uses));
        ledger.body_mut(uses[0].body).life = Life::Evacuated;
        for records in [1, 0] {
            ledger.drop_summary(&uses);
            assert_eq!((ledger.bodies().count(), ledger.counts.extras), (records, records));
        }
    }
}
