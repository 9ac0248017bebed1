//! Step 4 of a cycle: which suspects does nothing reach?
//!
//! Counts alone would keep a group of bodies that only call each other. So, from the suspects, we
//! gather every body that has no root of its own, and subtract the calls made within that group.
//! One with a caller left over is reached from outside, and saves all that it calls. The work is
//! bounded by the group, not by the cache.

use super::ledger::Ledger;
use super::record::{BodyId, BodySlot, Life};
use std::collections::BTreeMap;

impl Ledger {
    /// Condemns and gives the dead among `suspects` and the bodies that they call. Every stack has
    /// been accounted for in the present cycle.
    ///
    /// Suspects may be taken a few at a time: one that is saved by a caller still to be examined is
    /// gathered again with that caller.
    pub(crate) fn condemn(&mut self, suspects: &[BodyId]) -> Vec<BodyId> {
        let mut dead = Vec::new();
        let mut linked = Vec::new();
        for &id in suspects {
            let cycle = self.cycle;
            let Ok(body) = self.find(id) else { continue };
            body.suspected = false;
            if !body.is_unrooted(cycle) {
                // Too young, or in use only for now: the next cycle looks again.
                self.suspect(id.slot);
            } else if body.callers == 0 && body.callees.is_empty() {
                dead.push(id);
            } else {
                linked.push(id.slot);
            }
        }
        dead.extend(self.unreached(linked).map(|slot| self[slot].id));

        for id in &dead {
            self[id.slot].life = Life::Condemned;
        }
        for id in &dead {
            self.cut_edges(id.slot);
        }
        dead
    }

    /// The unrooted bodies, among `pending` and what they call, that no other body reaches.
    fn unreached(&self, mut pending: Vec<BodySlot>) -> impl Iterator<Item = BodySlot> {
        let mut outside_callers: BTreeMap<BodySlot, u32> =
            pending.iter().map(|&slot| (slot, self[slot].callers)).collect();
        while let Some(caller) = pending.pop() {
            for &callee in &self[caller].callees {
                if self[callee].is_unrooted(self.cycle) {
                    *outside_callers.entry(callee).or_insert_with(|| {
                        pending.push(callee);
                        self[callee].callers
                    }) -= 1;
                }
            }
        }

        pending.extend(outside_callers.iter().filter(|&(_, &left)| left > 0).map(|(slot, _)| slot));
        while let Some(saved) = pending.pop() {
            if outside_callers.remove(&saved).is_some() {
                pending.extend(&self[saved].callees);
            }
        }
        outside_callers.into_keys()
    }
}
