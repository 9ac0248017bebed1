//! Which foreign ranges there are, and which of them stacks point into.

use super::parked::{Change, Parked};
use crate::body::{BodyId, BodySlot};
use crate::error::Error;
use crate::ledger::{Callee, Dead, Ledger, Life, Use, UseKind};
use crate::space::{Extent, Writer};
use crate::store::{Feature, Locks, PointerMarker, Store};
use stackwalk::internal::Pointers;
use stackwalk::sync::Mutex;
use stackwalk::{CodeAddr, StackId, WalkOptions, plant};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// About what the cache's own records of a range take. A smaller one counts as this much towards a cycle.
const LEAST_WEIGHT: usize = 256;

#[derive(Default)]
pub(crate) struct Foreign {
    table: Mutex<Table>,
    /// Whether any range has been more than a function. Relaxed: the ledger's lock orders it before any cycle that has
    /// that range among its candidates.
    pub(super) has_data: AtomicBool,
}

/// Each distinct pointer in `parked` counts as one summary of each range that it touches.
#[derive(Default)]
struct Table {
    ranges: Writer,
    parked: Parked,
}

fn summary_of(body: BodySlot) -> [Use; 1] {
    [Use { body, kind: UseKind::Runs }]
}

impl Foreign {
    /// Reserves a body for each of `ranges`, which are not empty, or else for none. Each keeps all the others.
    pub(super) fn add(&self, store: &Store, ranges: &[Range<usize>]) -> Result<Vec<BodyId>, Error> {
        let (outside, own) = (&store.index.outside, store.memory.range());
        let Table { ranges: writer, parked } = &mut *self.table.lock();
        let mut sorted = ranges.to_vec();
        sorted.push(own.start.0..own.end.0);
        sorted.sort_unstable_by_key(|range| range.start);
        let neighbours = sorted.array_windows().map(|[low, high]| (high, low.clone()));
        let known = ranges.iter().filter_map(|it| Some((it, outside.at_or_below(it.end - 1)?.0)));
        if let Some((range, other)) =
            neighbours.chain(known).find(|(it, other)| it.start < other.end)
        {
            let addresses = |range: &Range<usize>| CodeAddr(range.start)..CodeAddr(range.end);
            return Err(Error::Overlap { range: addresses(range), other: addresses(&other) });
        }

        let mut ledger = store.ledger.lock();
        let bodies = Vec::from_iter(ranges.iter().map(|range| {
            let body = ledger.add(Extent::outside(range.start.wrapping_sub(own.start.0)));
            outside.insert(writer, range.clone(), body.slot);
            plant!(OverlookParkedPointers => return body);
            parked
                .within(range.start..=range.end)
                .for_each(|_| ledger.add_summary(&summary_of(body.slot)));
            body
        }));
        if let [first, .., last] = bodies[..] {
            for [caller, callee] in bodies.array_windows().chain([&[last, first]]) {
                ledger.add_call(caller.slot, None, &Callee::Body(callee.slot));
            }
        }
        Ok(bodies)
    }
}

impl Table {
    fn set_parked(&mut self, store: &Store, stack: StackId, pointers: &[usize]) {
        self.parked.set(stack, pointers, |pointer, change| {
            for body in store.index.outside.touching(pointer) {
                match change {
                    Change::Gained => store.ledger.lock().add_summary(&summary_of(body)),
                    Change::Lost => store.ledger.lock().drop_summary(&summary_of(body)),
                }
            }
        });
    }
}

impl PointerMarker for Foreign {
    fn summarise(&self, store: &Store, stack: StackId, pointers: &[usize]) {
        self.table.lock().set_parked(store, stack, pointers);
    }

    fn mark(&self, store: &Store, stack: StackId, pointers: &[usize]) {
        self.table.lock().set_parked(store, stack, &[]);
        // Only this cycle could free a body that is found.
        for body in pointers.iter().flat_map(|&it| store.index.outside.touching(it)) {
            store.ledger.lock().mark_used(body);
        }
    }

    fn supersede(&self, store: &Store, current: StackId) {
        let mut table = self.table.lock();
        if table.parked.is_superseded_by(current) {
            table.set_parked(store, current, &[]);
        }
    }
}

impl Feature for Foreign {
    fn changed(&self, store: &Store, ledger: &mut Ledger) {
        let is_retired = |&&slot: &&BodySlot| {
            ledger.body(slot).extent().is_outside() && ledger.body(slot).life == Life::Retired
        };
        let retired =
            ledger.changed().iter().filter(is_retired).filter_map(|&it| store.index.locate(it));
        let bytes: usize = retired.map(|it| it.len.max(LEAST_WEIGHT)).sum();
        ledger.counts.since_last_cycle.retired_bytes += bytes;
        ledger.counts.retired_outside_bytes += bytes;
    }

    fn adjust_walk(&self, store: &Store, options: &mut WalkOptions) {
        let outside = store.index.outside.clone();
        let is_wanted = Arc::new(move |it: CodeAddr| outside.touching(it.0).next().is_some());
        Pointers { is_wanted, may_be_data: self.has_data.load(Relaxed) }.include_in(options);
    }

    fn pointer_marker(&self) -> Option<&dyn PointerMarker> {
        Some(self)
    }

    fn freeing(&self, store: &Store, dead: &[Dead]) {
        let dead = dead.iter().filter(|it| it.extent.is_outside());
        for location in dead.filter_map(|it| store.index.locate(it.id.slot)) {
            store.index.outside.remove(&mut self.table.lock().ranges, location.start.0);
            store.ledger.lock().counts.retired_outside_bytes -= location.len.max(LEAST_WEIGHT);
        }
    }

    fn freeze(&self) -> Box<dyn Locks + '_> {
        Box::new(self.table.lock())
    }
}

mod tests {
    #![cfg(all(test, not(loom), target_os = "linux", target_arch = "x86_64"))]

    use super::*;
    use crate::{CodeCache, Config};

    #[test]
    fn range_counts_towards_a_cycle_only_from_its_retirement_until_it_is_freed() {
        testkit::in_own_process(|| {
            let cache = CodeCache::new(Config { threshold: None, ..Config::default() }).unwrap();
            let counted = || cache.core.store.ledger.lock().counts.retired_outside_bytes;
            // On a thread of its own, so that this stack never has the address.
            let hand_over = || {
                let (entry, region) =
                    (cache.entry::<extern "C" fn()>(), cache.reserve(16, 16).unwrap());
                // SAFETY: it is never called.
                unsafe { cache.publish(&entry, region) }.unwrap();
                entry.retire();
                cache.free_later(std::ptr::without_provenance(0x1234_5678_0000), 8, || ()).unwrap();
            };
            std::thread::scope(|scope| scope.spawn(hand_over).join().unwrap());
            assert_eq!(counted(), LEAST_WEIGHT);
            cache.reclaim().unwrap();
            assert_eq!(counted(), 0);
        });
    }
}
