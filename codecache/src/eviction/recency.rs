//! The order in which evictable bodies are evicted, kept at no cost to calls.
//!
//! Bodies queue as *warm*. When the warm ones outgrow their share, the oldest are *cooled*: their
//! entries lead to the fallback, though the code stays. A call revives a cold body and sends it to
//! the back of the warm queue. So the front of the cold queue has gone longest without a call.

use crate::body::BodySlot;
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Warmth {
    /// It is retired already, and only frames keep it.
    Retired,
    Cold,
    Warm,
}

/// Lower ranks are evicted first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    pub(super) warmth: Warmth,
    turn: u64,
}

#[derive(Default)]
pub(super) struct Recency {
    queue: BTreeMap<Rank, BodySlot>,
    turns: u64,
    warm_bytes: usize,
    cold_bytes: usize,
    retired_bytes: usize,
}

impl Recency {
    /// Those of the current bodies.
    pub(super) fn bytes(&self) -> usize {
        self.warm_bytes + self.cold_bytes
    }

    fn bytes_of(&mut self, warmth: Warmth) -> &mut usize {
        match warmth {
            Warmth::Retired => &mut self.retired_bytes,
            Warmth::Cold => &mut self.cold_bytes,
            Warmth::Warm => &mut self.warm_bytes,
        }
    }

    pub(super) fn push(&mut self, body: BodySlot, size: usize, warmth: Warmth) -> Rank {
        self.turns += 1;
        let rank = Rank { warmth, turn: self.turns };
        self.queue.insert(rank, body);
        *self.bytes_of(warmth) += size;
        rank
    }

    pub(super) fn remove(&mut self, rank: Rank, size: usize) {
        self.queue.remove(&rank);
        *self.bytes_of(rank.warmth) -= size;
    }

    pub(super) fn coldest_first(&self) -> impl Iterator<Item = BodySlot> {
        self.queue.values().copied()
    }

    /// The oldest warm body, if the warm ones take more than half of the room that evictable code
    /// could have. The youngest is never cooled: it has had no chance to be called.
    pub(super) fn next_to_cool(&self, free_bytes: usize) -> Option<BodySlot> {
        if self.warm_bytes <= (self.bytes() + free_bytes) / 2 {
            return None;
        }
        let mut warm = self.queue.range(Rank { warmth: Warmth::Warm, turn: 0 }..);
        warm.next().filter(|_| warm.next().is_some()).map(|(_, &body)| body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cold_bodies_are_evicted_first_and_each_kind_oldest_first() {
        let mut recency = Recency::default();
        let warmths = [Warmth::Warm, Warmth::Cold, Warmth::Warm, Warmth::Cold];
        let ranks = [0, 1, 2, 3].map(|n| recency.push(BodySlot(n), 10 << n, warmths[n as usize]));
        for (n, bytes_left) in [(1, 130), (3, 50), (0, 40), (2, 0)] {
            assert_eq!(recency.coldest_first().next(), Some(BodySlot(n)));
            recency.remove(ranks[n as usize], 10 << n);
            assert_eq!(recency.bytes(), bytes_left);
        }
        assert_eq!(recency.coldest_first().next(), None);
    }

    #[test]
    fn oldest_warm_body_is_cooled_past_half_of_the_room_unless_it_is_the_youngest_too() {
        let mut recency = Recency::default();
        recency.push(BodySlot(0), 20, Warmth::Cold);
        recency.push(BodySlot(1), 30, Warmth::Warm);
        assert_eq!(recency.next_to_cool(0), None);
        recency.push(BodySlot(2), 30, Warmth::Warm);
        assert_eq!([38, 40].map(|free| recency.next_to_cool(free)), [Some(BodySlot(1)), None]);
    }
}
