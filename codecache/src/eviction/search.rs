//! Choosing the bodies whose going makes room.
//!
//! Bodies are taken coldest first, each with the holes beside it, until some of them join into a stretch that is
//! long enough. Only those in that stretch are evicted, with any that call them.

use super::Eviction;
use super::recency::Recency;
use crate::body::{BodyId, BodySlot};
use crate::ledger::{Ledger, Life};
use crate::reclaim::Request;
use crate::space::Allocator;
use crate::store::Store;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Retires cold bodies so that the next cycle makes the room, or gives `None` if no choice would. A cycle has just
/// marked. The result lists those that go only if they are invalidated. The caller relinks next.
pub(super) fn evict(store: &Store, request: Request) -> Option<Vec<BodyId>> {
    let allocator = &store.space.lock().allocator;
    let evict = |ledger: &mut Ledger| {
        let recency = &mut *store.features.get::<Eviction>().recency.lock();
        let (chosen, stretches, examined, stuck) = Default::default();
        recency.recall_deferred();
        let evicts_parked = store.config.evict_parked;
        let mut search = Search {
            ledger,
            allocator,
            recency,
            evicts_parked,
            chosen,
            stretches,
            examined,
            stuck,
        };
        let victims = search.run(request);
        search.stuck.into_iter().for_each(|slot| recency.defer(slot));
        let mut parked = Vec::new();
        for slot in victims? {
            let id = ledger.body(slot).id;
            parked.extend(ledger.has_landable_frames(slot).then_some(id));
            store.counters.lock().evicted += u64::from(ledger.retire(id));
        }
        Some(parked)
    };
    store.change_without_relinking(evict).0
}

struct Search<'a> {
    ledger: &'a Ledger,
    allocator: &'a Allocator,
    recency: &'a Recency,
    evicts_parked: bool,
    /// The bodies that could go, by offset.
    chosen: BTreeMap<usize, BodySlot>,
    /// What those and the holes beside them add up to: the end of each stretch, by its start.
    stretches: BTreeMap<usize, usize>,
    examined: BTreeSet<BodySlot>,
    /// Those among them that must stay.
    stuck: BTreeSet<BodySlot>,
}

impl Search<'_> {
    fn run(&mut self, Request { size, align, .. }: Request) -> Option<BTreeSet<BodySlot>> {
        for coldest in self.recency.coldest_first() {
            let mut pending = vec![coldest];
            while let Some(slot) = pending.pop() {
                for slot in self.newly_free_to_go(slot) {
                    let stretch = self.choose(slot);
                    let start = stretch.start.next_multiple_of(align);
                    if start + size <= stretch.end {
                        return Some(self.victims(start..start + size));
                    }
                    // Retired bodies that it keeps.
                    pending.extend(
                        self.ledger.callees(slot).filter(|&it| self.recency.warmth(it).is_none()),
                    );
                }
            }
        }
        None
    }

    /// Whether the next cycle would free it, if it and its callers were evicted.
    fn could_go(&self, slot: BodySlot) -> bool {
        let (ledger, body) = (self.ledger, self.ledger.body(slot));
        let is_unlinked = self.recency.warmth(slot).is_some() || body.life.is_collectable();
        let frames_can_go = self.evicts_parked || body.life == Life::Invalidated;
        is_unlinked
            && !ledger.is_in_use(slot)
            && (frames_can_go || !ledger.has_landable_frames(slot))
    }

    /// Whether it and all that lead to it could go. No body is examined twice.
    fn can_go(&mut self, slot: BodySlot) -> bool {
        let (ledger, mut pending, mut stuck) = (self.ledger, vec![slot], Vec::new());
        while let Some(next) = pending.pop() {
            if !self.examined.insert(next) {
                continue;
            } else if self.could_go(next)
                && !ledger.callers(next).any(|it| self.stuck.contains(&it))
            {
                pending.extend(ledger.callers(next));
            } else {
                stuck.push(next);
            }
        }
        while let Some(next) = stuck.pop() {
            if self.stuck.insert(next) {
                stuck.extend(ledger.callees(next).filter(|it| self.examined.contains(it)));
            }
        }
        !self.stuck.contains(&slot)
    }

    /// `slot` and all that lead to it, but for those chosen already. Nothing if one of them must stay.
    fn newly_free_to_go(&mut self, slot: BodySlot) -> BTreeSet<BodySlot> {
        let (mut group, mut pending) =
            (BTreeSet::new(), Vec::from_iter(self.can_go(slot).then_some(slot)));
        while let Some(next) = pending.pop() {
            if !self.chosen.contains_key(&self.ledger.body(next).extent().offset)
                && group.insert(next)
            {
                pending.extend(self.ledger.callers(next));
            }
        }
        // Neither takes any of the room for code.
        group.retain(|&it| {
            self.ledger.body(it).life != Life::Pads && !self.ledger.body(it).extent().is_outside()
        });
        group
    }

    /// Gives the stretch that it is now part of.
    fn choose(&mut self, slot: BodySlot) -> Range<usize> {
        let extent = self.ledger.body(slot).extent();
        self.chosen.insert(extent.offset, slot);
        let mut stretch = self.allocator.with_neighbours(extent);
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
    fn victims(&self, room: Range<usize>) -> BTreeSet<BodySlot> {
        let below = self.chosen.range(..room.end).rev().map(|(_, &slot)| slot);
        let mut pending = Vec::from_iter(
            below.take_while(|&it| self.ledger.body(it).extent().range().end > room.start),
        );
        let mut victims = BTreeSet::new();
        while let Some(slot) = pending.pop() {
            if victims.insert(slot) {
                pending.extend(self.ledger.callers(slot));
            }
        }
        victims
    }
}
