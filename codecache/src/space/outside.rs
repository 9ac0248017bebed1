//! The bodies that lie outside the cache's memory, in order of address.
//!
//! It is a skip list with one writer. A reader takes no lock and never waits for that writer, so it may be a signal
//! handler that has interrupted it: the list is whole after each store. A node is reused but never freed, and a reader
//! that may have met a reused one starts again.

use super::growing::{Growing, Row};
use crate::body::BodySlot;
use foldhash::fast::FixedState;
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize, fence};

/// Each has a quarter of the nodes of the one below.
const LEVELS: usize = 11;

/// The number of the next node on each level. Nodes count from 1.
type Links = [AtomicU32; LEVELS];

struct Node {
    start: AtomicUsize,
    end: AtomicUsize,
    slot: AtomicU32,
    links: Links,
}

// SAFETY: it is made of numbers.
unsafe impl Row for Node {}

/// Ranges that do not overlap, and do not begin at zero.
#[derive(Default)]
pub(crate) struct Outside {
    first: Links,
    nodes: Growing<Node>,
    removals: AtomicUsize,
    /// No range has ever ended higher, which answers for most words at once. Relaxed: a reader can count only on the
    /// ranges that something else has shown it.
    highest: AtomicUsize,
}

/// The right to change one list.
#[derive(Default)]
pub(crate) struct Writer {
    vacant: Vec<u32>,
    nodes: u32,
    insertions: u64,
}

impl Outside {
    /// Follows the list to the last node that begins at or below `address`, and gives `passing` the links at which it
    /// leaves each level.
    fn descend<'a>(
        &'a self,
        address: usize,
        mut passing: impl FnMut(usize, &'a Links),
    ) -> Option<&'a Node> {
        let (mut last, mut reached, mut links) = (None, 0, &self.first);
        for level in (0..LEVELS).rev() {
            // Pairs with the Releases in `insert` and `remove`, and shows the node's fields.
            while let Some(next) = self.node(links[level].load(Acquire))
                && let start = next.start.load(Relaxed)
                // A reused node could lead round in a circle.
                && reached < start
                && start <= address
            {
                (last, reached, links) = (Some(next), start, &next.links);
            }
            passing(level, links);
        }
        last
    }

    fn node(&self, number: u32) -> Option<&Node> {
        self.nodes.get(number.checked_sub(1)? as usize)
    }

    /// The last range that begins at or below `address`.
    pub(crate) fn at_or_below(&self, address: usize) -> Option<(Range<usize>, BodySlot)> {
        loop {
            // Pairs with the Release in `remove`: we do not meet the nodes that it has counted.
            let removals = self.removals.load(Acquire);
            let found =
                self.descend(address, |_, _| ()).map(|Node { start, end, slot, .. }| {
                    (start.load(Relaxed)..end.load(Relaxed), BodySlot(slot.load(Relaxed)))
                });
            // Pairs with the fence in `insert`.
            fence(Acquire);
            if self.removals.load(Relaxed) == removals {
                return found;
            }
        }
    }

    /// The body that `address` lies in, and then the one that it lies just past.
    pub(crate) fn touching(&self, address: usize) -> impl Iterator<Item = BodySlot> {
        let reaching = |below| self.at_or_below(below).filter(|(range, _)| address <= range.end);
        let first = (address <= self.highest.load(Relaxed)).then(|| reaching(address)).flatten();
        let second = first.as_ref().filter(|(range, _)| range.start == address);
        let second = second.and_then(|_| reaching(address - 1));
        first.into_iter().chain(second).map(|(_, slot)| slot)
    }

    /// `range` overlaps no other.
    pub(crate) fn insert(&self, writer: &mut Writer, range: Range<usize>, slot: BodySlot) {
        let number = writer.vacant.pop().unwrap_or_else(|| {
            writer.nodes += 1;
            writer.nodes
        });
        writer.insertions += 1;
        let luck = FixedState::default().hash_one(writer.insertions).trailing_zeros() as usize;
        let (node, mut before) =
            (self.nodes.get_or_make(number as usize - 1), [&self.first; LEVELS]);
        self.descend(range.start, |level, links| before[level] = links);
        self.highest.fetch_max(range.end, Relaxed);
        // Pairs with the fence in `at_or_below`: a reader that sees a new field sees the node's removal counted.
        fence(Release);
        node.start.store(range.start, Relaxed);
        node.end.store(range.end, Relaxed);
        node.slot.store(slot.0, Relaxed);
        for (level, links) in before.into_iter().enumerate().take(1 + luck / 2) {
            node.links[level].store(links[level].load(Relaxed), Relaxed);
            // Pairs with the Acquire in `descend`.
            links[level].store(number, Release);
        }
    }

    /// A range begins at `start`.
    pub(crate) fn remove(&self, writer: &mut Writer, start: usize) {
        let mut before = [&self.first; LEVELS];
        self.descend(start - 1, |level, links| before[level] = links);
        let number = before[0][0].load(Relaxed);
        let node = self.node(number).expect("the range is listed");
        for (level, links) in before.into_iter().enumerate().rev() {
            if links[level].load(Relaxed) == number {
                // Pairs with the Acquire in `descend`.
                links[level].store(node.links[level].load(Relaxed), Release);
            }
        }
        // Pairs with the Acquire in `at_or_below`.
        self.removals.fetch_add(1, Release);
        writer.vacant.push(number);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use std::collections::BTreeMap;
    use std::sync::atomic::AtomicBool;

    #[test]
    fn list_agrees_with_a_plain_map() {
        let (list, mut writer, mut model) =
            (Outside::default(), Writer::default(), BTreeMap::new());
        let mut random = fastrand::Rng::with_seed(1);
        for slot in (0..5000).map(BodySlot) {
            let start = 4 * random.usize(1..500);
            if model.remove(&start).is_some() {
                list.remove(&mut writer, start);
            } else {
                let end = start + random.usize(1..=4);
                model.insert(start, (end, slot));
                list.insert(&mut writer, start..end, slot);
            }
            let address = random.usize(..2010);
            let touching = model.range(..=address).rev().take_while(|(_, it)| address <= it.0);
            assert!(list.touching(address).eq(touching.map(|(_, it)| it.1)), "at {address}");
        }
        assert!(writer.nodes < 500, "nodes are reused");
    }

    #[test]
    fn reader_finds_a_range_that_stays_while_those_around_it_come_and_go() {
        let (list, mut writer, is_over) =
            (Outside::default(), Writer::default(), AtomicBool::new(false));
        list.insert(&mut writer, 1001..1002, BodySlot(7));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    assert_eq!(list.at_or_below(1001), Some((1001..1002, BodySlot(7))));
                }
            });
            let (mut random, mut listed) = (fastrand::Rng::with_seed(1), [false; 20]);
            for _ in 0..50_000 {
                let which = random.usize(..listed.len());
                let start = 100 * which + 50;
                listed[which] ^= true;
                match listed[which] {
                    true => list.insert(&mut writer, start..start + 1, BodySlot(0)),
                    false => list.remove(&mut writer, start),
                }
            }
            is_over.store(true, Relaxed);
        });
    }
}
