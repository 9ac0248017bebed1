//! The sweep's question: which suspects does nothing reach? It is answered in small steps, between which the ledger
//! may change.
//!
//! A suspect that nothing calls is dead, and what it called is examined next. That alone would keep bodies that only
//! call each other. So from the other suspects we gather a *group*, of every body that has no root of its own, and
//! subtract the calls made within it. A member with a call left over is reached from outside, and saves all that it
//! calls. The work is bounded by the group, not by the cache.
//!
//! The sweep can pause after any body. A pin or a call that is added meanwhile saves its part of the group.

use super::unseen::WasStored;
use super::{Attachment, CycleNumber, Ledger, Life};
use crate::body::{BodyId, BodySlot};
use crate::space::Extent;
use std::collections::BTreeMap;
use std::mem;

/// How many of a body's callers are asked for a root, which spares gathering all that it calls.
const CALLERS_ASKED: usize = 8;

/// The most steps that one call takes. That bounds how long the ledger stays locked, and the memory for listing the dead.
const MOST_STEPS: usize = 4096;

/// Names a list of suspects. Two names are enough, since a sweep empties its list before the next takes one.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct List(bool);

#[derive(Default)]
pub(super) struct Sweep {
    /// Retired bodies that may have lost their last holder. A cycle looks at no others, so the ones
    /// that are still held cost it nothing.
    suspects: Vec<BodyId>,
    /// The name of that list.
    list: List,
    /// For each member, the calls to it that are not known to come from the group.
    group: BTreeMap<BodySlot, u32>,
    /// What is left to do. Each list waits until those before it are empty.
    unexamined: Vec<BodyId>,
    called: Vec<BodyId>,
    ungathered: Vec<BodySlot>,
    uncounted: Vec<BodySlot>,
    saved: Vec<BodySlot>,
}

impl Sweep {
    /// The body has gained a holder or a caller, which a sweep that is under way has not counted.
    #[inline]
    pub(super) fn save(&mut self, slot: BodySlot) {
        stackwalk::plant!(OverlookLateHolder => return);
        if self.group.contains_key(&slot) {
            self.saved.push(slot);
        }
    }
}

/// A body that has been condemned.
#[derive(Clone, Copy)]
pub(crate) struct Dead {
    pub(crate) id: BodyId,
    pub(crate) extent: Extent,
    was: Life,
}

impl Dead {
    pub(crate) fn may_have_run(&self) -> bool {
        !matches!(self.was, Life::Reserved | Life::Abandoned)
    }
}

impl Ledger {
    /// Asks the next sweep to look at a body, if it is retired and nothing will ask later.
    pub(super) fn suspect(&mut self, slot: BodySlot) {
        let (list, body) = (self.sweep.list, self.body_mut(slot));
        if body.life.is_collectable()
            && !body.is_held()
            && body.listed_on.replace(list) != Some(list)
        {
            let id = body.id;
            self.sweep.suspects.push(id);
        }
    }

    pub(super) fn suspects(&self) -> impl Iterator<Item = BodyId> {
        self.sweep.suspects.iter().copied()
    }

    /// Makes candidates of the bodies retired so far.
    pub(crate) fn begin_cycle(&mut self, will_sweep: bool) -> CycleNumber {
        if will_sweep {
            self.counts.since_last_cycle = Default::default();
        }
        self.unseen.begin_cycle();
        self.cycle.0 += 1;
        self.cycle
    }

    /// Takes the suspects. Every stack has been accounted for in the present cycle.
    pub(crate) fn begin_sweep(&mut self) {
        let Sweep { suspects, unexamined, list, .. } = &mut self.sweep;
        *unexamined = mem::take(suspects);
        *list = List(!list.0);
        self.marked = self.cycle;
    }

    /// Takes up to `steps` steps of the sweep. Gives the bodies that it has condemned, and whether it has ended.
    pub(crate) fn sweep(&mut self, steps: usize, was_stored: WasStored<'_>) -> (Vec<Dead>, bool) {
        let steps = steps.min(MOST_STEPS);
        let mut dead = Vec::with_capacity(self.sweep.unexamined.len().min(steps));
        let has_ended = (0..steps).any(|_| !self.step(&mut dead, was_stored));
        (dead, has_ended)
    }

    /// Says whether there may be more to do.
    fn step(&mut self, dead: &mut Vec<Dead>, was_stored: WasStored<'_>) -> bool {
        if let Some(id) = self.sweep.unexamined.pop() {
            self.examine(id, dead, was_stored);
        } else if let Some(id) = self.sweep.called.pop() {
            self.find(id).is_some().then(|| self.join(id.slot, was_stored));
        } else if let Some(member) = self.sweep.ungathered.pop() {
            for callee in Vec::from_iter(self.callees(member)) {
                // A call that was added since the callee joined has saved it.
                if let Some(calls) = self.join(callee, was_stored) {
                    *calls = calls.saturating_sub(1);
                }
            }
            self.sweep.uncounted.push(member);
        } else if let Some(member) = self.sweep.uncounted.pop() {
            self.sweep.saved.extend((self.sweep.group[&member] > 0).then_some(member));
        } else if let Some(saved) = self.sweep.saved.pop() {
            if self.sweep.group.remove(&saved).is_some() {
                let callees = Vec::from_iter(self.callees(saved));
                self.sweep.saved.extend(callees);
            }
        } else {
            // All at once, since a new call to one would bring back the rest.
            let ring = Vec::from_iter(mem::take(&mut self.sweep.group).into_keys());
            dead.extend(ring.iter().map(|&member| self.condemn(member)));
            ring.into_iter().for_each(|member| self.cut_calls(member, Self::suspect));
            self.sweep.unexamined = Vec::new();
            return false;
        }
        true
    }

    fn examine(&mut self, id: BodyId, dead: &mut Vec<Dead>, was_stored: WasStored<'_>) {
        if let Some(body) = self.bodies.get_mut(id.slot).filter(|body| body.id == id) {
            body.listed_on.take_if(|list| *list != self.sweep.list);
            self.keep_if_entered(id.slot, was_stored);
        }
        match self.find(id) {
            None => {}
            // Too young, or in use only for now: the next cycle looks again.
            Some(body) if !body.is_unrooted(self.cycle) => self.suspect(id.slot),
            Some(body) if body.extras().calls > 0 => self.sweep.called.push(id),
            Some(_) => {
                dead.push(self.condemn(id.slot));
                self.cut_calls(id.slot, |ledger, callee| {
                    let callee = ledger.body(callee).id;
                    ledger.sweep.unexamined.push(callee);
                });
            }
        }
    }

    /// Gives the body's count in the group, unless it is plainly alive.
    fn join(&mut self, slot: BodySlot, was_stored: WasStored<'_>) -> Option<&mut u32> {
        if !self.sweep.group.contains_key(&slot) {
            self.keep_if_entered(slot, was_stored);
            let is_unrooted = |slot| self.body(slot).is_unrooted(self.cycle);
            if !is_unrooted(slot) || !self.callers(slot).take(CALLERS_ASKED).all(is_unrooted) {
                return None;
            }
            self.sweep.group.insert(slot, self.body(slot).extras().calls);
            self.sweep.ungathered.push(slot);
        }
        self.sweep.group.get_mut(&slot)
    }

    pub(super) fn condemn(&mut self, slot: BodySlot) -> Dead {
        let body = self.body(slot);
        let dead = Dead { id: body.id, extent: body.extent(), was: body.life };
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
            let was_last_version = body.entry.take().is_some_and(|it| it.count_version(-1) == 0);
            body.extras.iter_mut().for_each(|it| attachments.append(&mut it.attachments));
            if body.extras().holders.landable_summaries == 0 {
                self.vacate(id.slot);
            }
            self.counts.entries -= usize::from(was_last_version);
            self.counts.freed += u64::from(was.is_published());
            if !matches!(was, Life::Reserved | Life::Pads) {
                self.counts.retired_bytes -= extent.size;
            }
        }
        (self.counts.freed - before) as usize
    }

    pub(super) fn vacate(&mut self, slot: BodySlot) {
        self.counts.extras -= usize::from(self.bodies.remove(slot).extras.is_some());
    }
}
