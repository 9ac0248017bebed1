//! The order in which evictable bodies are evicted, kept at no cost to calls.
//!
//! Bodies queue as *warm*. When the warm ones outgrow their share, the oldest are *cooled*: their
//! entries lead to the fallback, though the code stays. A call revives a cold body and sends it to
//! the back of the warm queue. So the front of the cold queue has gone longest without a call.
//!
//! A body that a search has found in use is *deferred*, so that the next need not begin with it. Each search first
//! returns a few of those to their queues.

use crate::body::BodySlot;
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Warmth {
    /// It is retired already, and only frames keep it.
    Retired,
    Cold,
    Warm,
}

/// How many bodies that are in use a search may examine, on average, beyond those that it meets for the first time.
const RECALLS_PER_SEARCH: isize = 4;

/// Lower ranks are evicted first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    queue: Queue,
    turn: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Queue {
    Of(Warmth),
    Deferred,
}

#[derive(Default)]
pub(super) struct Recency {
    queue: BTreeMap<Rank, BodySlot>,
    /// By slot.
    ranks: Vec<Option<(Warmth, Rank)>>,
    turns: u64,
    /// By warmth.
    bytes: [usize; 3],
    /// Each search adds to it, and each deferral takes one away.
    credit: isize,
}

impl Recency {
    /// Those of the current bodies.
    pub(super) fn bytes(&self) -> usize {
        self.bytes[Warmth::Warm as usize] + self.bytes[Warmth::Cold as usize]
    }

    pub(super) fn warmth(&self, body: BodySlot) -> Option<Warmth> {
        Some(self.ranks.get(body.0 as usize)?.as_ref()?.0)
    }

    /// Moves a body to the back of a queue, or out of them all.
    pub(super) fn requeue(&mut self, body: BodySlot, size: usize, warmth: Option<Warmth>) {
        self.ranks.resize(self.ranks.len().max(body.0 as usize + 1), None);
        if let Some((old, rank)) = self.ranks[body.0 as usize].take() {
            self.queue.remove(&rank);
            self.bytes[old as usize] -= size;
        }
        if let Some(warmth) = warmth {
            self.bytes[warmth as usize] += size;
            self.push(body, warmth, Queue::Of(warmth));
        }
    }

    fn push(&mut self, body: BodySlot, warmth: Warmth, queue: Queue) {
        self.turns += 1;
        let rank = Rank { queue, turn: self.turns };
        self.ranks[body.0 as usize]
            .replace((warmth, rank))
            .inspect(|(_, old)| _ = self.queue.remove(old));
        self.queue.insert(rank, body);
    }

    fn waiting_in(&self, queue: Queue) -> impl Iterator<Item = BodySlot> {
        self.queue
            .range(Rank { queue, turn: 0 }..Rank { queue, turn: u64::MAX })
            .map(|(_, &body)| body)
    }

    pub(super) fn defer(&mut self, body: BodySlot) {
        self.credit -= 1;
        self.warmth(body).inspect(|&warmth| self.push(body, warmth, Queue::Deferred));
    }

    pub(super) fn recall_deferred(&mut self) {
        self.credit = (self.credit + RECALLS_PER_SEARCH).min(RECALLS_PER_SEARCH);
        for body in
            Vec::from_iter(self.waiting_in(Queue::Deferred).take(self.credit.max(0) as usize))
        {
            self.warmth(body).inspect(|&warmth| self.push(body, warmth, Queue::Of(warmth)));
        }
    }

    pub(super) fn coldest_first(&self) -> impl Iterator<Item = BodySlot> {
        self.queue.values().copied()
    }

    /// The oldest warm body, if the warm ones take more than half of the room that evictable code
    /// could have. The youngest is never cooled: it has had no chance to be called.
    pub(super) fn next_to_cool(&self, free_bytes: usize) -> Option<BodySlot> {
        if self.bytes[Warmth::Warm as usize] <= (self.bytes() + free_bytes) / 2 {
            return None;
        }
        let mut warm = self.waiting_in(Queue::Of(Warmth::Warm));
        warm.next().filter(|_| warm.next().is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cold_bodies_are_evicted_first_and_each_kind_oldest_first() {
        let mut recency = Recency::default();
        let warmths = [Warmth::Warm, Warmth::Cold, Warmth::Warm, Warmth::Cold];
        (0..4).for_each(|n| recency.requeue(BodySlot(n), 10 << n, Some(warmths[n as usize])));
        for (n, bytes_left) in [(1, 130), (3, 50), (0, 40), (2, 0)] {
            assert_eq!(recency.coldest_first().next(), Some(BodySlot(n)));
            recency.requeue(BodySlot(n), 10 << n, None);
            assert_eq!(recency.bytes(), bytes_left);
        }
        assert_eq!(recency.coldest_first().next(), None);
    }

    #[test]
    fn oldest_warm_body_is_cooled_past_half_of_the_room_unless_it_is_the_youngest_too() {
        let mut recency = Recency::default();
        recency.requeue(BodySlot(0), 20, Some(Warmth::Cold));
        recency.requeue(BodySlot(1), 30, Some(Warmth::Warm));
        assert_eq!(recency.next_to_cool(0), None);
        recency.requeue(BodySlot(2), 30, Some(Warmth::Warm));
        assert_eq!([38, 40].map(|free| recency.next_to_cool(free)), [Some(BodySlot(1)), None]);
    }
}
