//! Choosing the bodies whose going makes room.
//!
//! Bodies are taken coldest first, each with the holes beside it, until some of them join into a stretch that is
//! long enough. Only those in that stretch are evicted, with any that call them.

use super::Ledger;
use crate::body::{BodyId, BodySlot};
use crate::error::Error;
use crate::table::record::{BodyRecord, Life};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

impl Ledger {
    /// Retires cold bodies so that the next cycle makes room for `size` bytes, or gives `None` if no choice
    /// would. A cycle has just marked. The result lists those that go only if they are invalidated.
    pub(crate) fn evict(&mut self, size: usize, align: usize) -> Option<Vec<BodyId>> {
        let mut search = Search::default();
        let victims = search.run(self, size, align);
        // They are in use, so the next search need not begin with them.
        for slot in search.stuck {
            self.rank(slot, self.body(slot).rank.map(|rank| rank.warmth));
        }
        let mut parked = Vec::new();
        for slot in victims? {
            let body = self.body(slot);
            parked.extend(self.has_parked_frames(body).then_some(body.id));
            if body.life == Life::Current {
                self.unlink(slot);
                self.stats.evicted += 1;
            }
        }
        Some(parked)
    }

    /// Says what is in the way of `requested` bytes.
    pub(crate) fn full(&self, requested: usize, capacity: usize) -> Error {
        let (free, retained) = (self.free_bytes(), self.retired_bytes);
        let (largest_free, evictable) = (self.allocator.largest_hole(), self.recency.bytes());
        let fixed = self.stats.used_bytes - retained - evictable;
        Error::Full { requested, capacity, free, largest_free, fixed, evictable, retained }
    }

    fn has_parked_frames(&self, body: &BodyRecord) -> bool {
        body.landable_summaries > 0 || body.parked_in == self.cycle
    }

    /// Whether the next cycle would free it, if it and its callers were evicted.
    fn could_go(&self, slot: BodySlot) -> bool {
        let body = self.body(slot);
        let is_unlinked = body.rank.is_some() || matches!(body.life, Life::Retired { .. });
        let is_in_use = body.summaries > 0 || body.pins > 0 || body.used_in == self.cycle;
        let frames_can_go = self.evicts_parked || body.is_invalidated;
        is_unlinked && !is_in_use && (frames_can_go || !self.has_parked_frames(body))
    }
}

#[derive(Default)]
struct Search {
    /// The bodies that could go, by offset.
    chosen: BTreeMap<usize, BodySlot>,
    /// What those and the holes beside them add up to: the end of each stretch, by its start.
    stretches: BTreeMap<usize, usize>,
    stuck: BTreeSet<BodySlot>,
}

impl Search {
    fn run(&mut self, ledger: &Ledger, size: usize, align: usize) -> Option<BTreeSet<BodySlot>> {
        for coldest in ledger.recency.coldest_first() {
            let mut pending = vec![coldest];
            while let Some(slot) = pending.pop() {
                for slot in self.newly_free_to_go(ledger, slot) {
                    let stretch = self.choose(ledger, slot);
                    let start = stretch.start.next_multiple_of(align);
                    if start + size <= stretch.end {
                        return Some(self.victims(ledger, start..start + size));
                    }
                    // Retired bodies that it keeps.
                    let callees = ledger.body(slot).callees.keys();
                    pending.extend(callees.filter(|&&it| ledger.body(it).rank.is_none()));
                }
            }
        }
        None
    }

    /// `slot` and all that lead to it, but for those chosen already. Nothing if one of them must stay.
    fn newly_free_to_go(&mut self, ledger: &Ledger, slot: BodySlot) -> BTreeSet<BodySlot> {
        let (mut group, mut pending) = (BTreeSet::new(), vec![slot]);
        while let Some(next) = pending.pop() {
            if self.stuck.contains(&next) || !ledger.could_go(next) {
                self.stuck.insert(slot);
                return BTreeSet::new();
            }
            if !self.chosen.contains_key(&ledger.extent(next).offset) && group.insert(next) {
                pending.extend(&ledger.body(next).callers);
            }
        }
        group.retain(|&it| !ledger.is_pads(ledger.extent(it)));
        group
    }

    /// Gives the stretch that it is now part of.
    fn choose(&mut self, ledger: &Ledger, slot: BodySlot) -> Range<usize> {
        let extent = ledger.extent(slot);
        self.chosen.insert(extent.offset, slot);
        let mut stretch = ledger.allocator.with_neighbours(extent);
        while let Some((&start, &end)) = self.stretches.range(..=stretch.end).next_back()
            && end >= stretch.start
        {
            self.stretches.remove(&start);
            stretch = start.min(stretch.start)..end.max(stretch.end);
        }
        self.stretches.insert(stretch.start, stretch.end);
        stretch
    }

    /// The bodies that lie in `room`, and all that lead to them.
    fn victims(&self, ledger: &Ledger, room: Range<usize>) -> BTreeSet<BodySlot> {
        let below = self.chosen.range(..room.end).rev().map(|(_, &slot)| slot);
        let mut pending =
            Vec::from_iter(below.take_while(|&it| ledger.extent(it).range().end > room.start));
        let mut victims = BTreeSet::new();
        while let Some(slot) = pending.pop() {
            if victims.insert(slot) {
                pending.extend(&ledger.body(slot).callers);
            }
        }
        victims
    }
}
