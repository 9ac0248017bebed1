//! The sweep's question: which suspects does nothing reach?
//!
//! Counts alone would keep a group of bodies that only call each other. So, from the suspects, we
//! gather every body that has no root of its own, and subtract the calls made within that group.
//! One with a caller left over is reached from outside, and saves all that it calls. The work is
//! bounded by the group, not by the cache.

use super::{Attachment, CycleNumber, Ledger, Life};
use crate::body::{BodyId, BodySlot};
use crate::space::Extent;
use std::collections::BTreeMap;
use std::mem;

#[derive(Default)]
pub(super) struct Sweep {
    /// Retired bodies that may have lost their last holder. A cycle looks at no others, so the ones
    /// that are still held cost it nothing.
    suspects: Vec<BodyId>,
    /// How many such lists sweeps have taken.
    lists_taken: u64,
}

/// A body that has been condemned.
#[derive(Clone, Copy)]
pub(crate) struct Dead {
    pub(crate) id: BodyId,
    pub(crate) extent: Extent,
    was: Life,
}

impl Ledger {
    /// Asks the next sweep to look at a body, if it is retired and nothing will ask later.
    pub(super) fn suspect(&mut self, slot: BodySlot) {
        let (list, body) = (self.sweep.lists_taken + 1, self.body_mut(slot));
        if body.life.is_collectable()
            && !body.is_held()
            && mem::replace(&mut body.listed_on, list) != list
        {
            let id = body.id;
            self.sweep.suspects.push(id);
        }
    }

    /// Makes candidates of the bodies retired so far.
    pub(crate) fn begin_cycle(&mut self) -> CycleNumber {
        self.cycle.0 += 1;
        self.cycle
    }

    pub(crate) fn take_suspects(&mut self) -> Vec<BodyId> {
        self.sweep.lists_taken += 1;
        mem::take(&mut self.sweep.suspects)
    }

    /// Condemns and gives the dead among `suspects` and the bodies that they call. Every stack has
    /// been accounted for in the present cycle.
    pub(crate) fn sweep(&mut self, suspects: &[BodyId]) -> Vec<Dead> {
        let (mut dead, mut linked) = (Vec::new(), Vec::new());
        for &id in suspects {
            match self.find(id) {
                None => {}
                // Too young, or in use only for now: the next cycle looks again.
                Some(body) if !body.is_unrooted(self.cycle) => self.suspect(id.slot),
                Some(body) if body.calls == 0 && self.callees(id.slot).next().is_none() => {
                    dead.push(id.slot)
                }
                Some(_) => linked.push(id.slot),
            }
        }
        dead.extend(self.unreached(linked));
        let dead = Vec::from_iter(dead.into_iter().map(|slot| self.condemn(slot)));
        dead.iter().for_each(|it| self.cut_calls(it.id.slot, Self::suspect));
        dead
    }

    /// The bodies with no root, among `pending` and what they call, that no other body reaches.
    fn unreached(&self, mut pending: Vec<BodySlot>) -> impl Iterator<Item = BodySlot> + use<> {
        let mut outside_calls =
            BTreeMap::from_iter(pending.iter().map(|&it| (it, self.body(it).calls)));
        while let Some(caller) = pending.pop() {
            for callee in self.callees(caller).filter(|&it| self.body(it).is_unrooted(self.cycle)) {
                *outside_calls.entry(callee).or_insert_with(|| {
                    pending.push(callee);
                    self.body(callee).calls
                }) -= 1;
            }
        }

        pending.extend(outside_calls.iter().filter(|&(_, &left)| left > 0).map(|(slot, _)| slot));
        while let Some(saved) = pending.pop() {
            if outside_calls.remove(&saved).is_some() {
                pending.extend(self.callees(saved));
            }
        }
        outside_calls.into_keys()
    }

    pub(super) fn condemn(&mut self, slot: BodySlot) -> Dead {
        let body = self.body(slot);
        let dead = Dead { id: body.id, extent: body.extent, was: body.life };
        if dead.was == Life::Retired {
            self.unlist_version(slot);
        }
        self.set_life(slot, Life::Condemned);
        dead
    }

    /// Forgets bodies whose memory has been freed, and gives how many had been published. The caller drops their
    /// `attachments` once it holds no lock.
    pub(crate) fn erase(&mut self, dead: &[Dead], attachments: &mut Vec<Attachment>) -> usize {
        let before = self.counts.freed;
        for &Dead { id, extent, was } in dead {
            let body = self.body_mut(id.slot);
            body.life = Life::Evacuated;
            body.entry.take().inspect(|entry| entry.count_version(-1));
            attachments.append(&mut body.attachments);
            if body.landable_summaries == 0 {
                self.vacate(id.slot);
            }
            self.counts.freed += u64::from(was.is_published());
            if !matches!(was, Life::Reserved | Life::Pads) {
                self.counts.retired_bytes -= extent.size;
            }
        }
        (self.counts.freed - before) as usize
    }

    pub(super) fn vacate(&mut self, slot: BodySlot) {
        self.bodies[slot.0 as usize] = None;
        self.vacant.push(slot);
    }
}
