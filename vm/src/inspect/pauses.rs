//! How long reclamation has kept carriers from guest code.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use codecache::Observer;
use stackwalk::Pause;

/// Each power of two has this many bits of buckets.
const PRECISION: u32 = 5;

/// A histogram that a paused carrier adds to without a lock. The counters guard no data, so all
/// accesses are Relaxed.
pub(crate) struct Pauses {
    buckets: Box<[AtomicU64]>,
    longest: AtomicU64,
}

fn bucket(nanos: u64) -> usize {
    let dropped_bits = (nanos | 1).ilog2().saturating_sub(PRECISION);
    ((u64::from(dropped_bits) << PRECISION) + (nanos >> dropped_bits)) as usize
}

fn largest_in(bucket: usize) -> u64 {
    let dropped_bits = (bucket as u64 >> PRECISION).saturating_sub(1);
    (bucket as u64 - (dropped_bits << PRECISION)) << dropped_bits | ((1 << dropped_bits) - 1)
}

impl Pauses {
    pub(crate) fn new() -> Self {
        let buckets = (0..=bucket(u64::MAX)).map(|_| AtomicU64::new(0)).collect();
        Self { buckets, longest: AtomicU64::new(0) }
    }

    fn record(&self, nanos: u64) {
        self.longest.fetch_max(nanos, Relaxed);
        self.buckets[bucket(nanos)].fetch_add(1, Relaxed);
    }

    pub(crate) fn count_p99_max(&self) -> (u64, u64, u64) {
        let counts: Vec<_> = self.buckets.iter().map(|count| count.load(Relaxed)).collect();
        let (total, longest) = (counts.iter().sum::<u64>(), self.longest.load(Relaxed));
        let mut seen = 0;
        let p99 = counts.iter().position(|count| {
            seen += count;
            100 * seen >= 99 * total
        });
        (total, p99.map_or(0, largest_in).min(longest), longest)
    }
}

impl Observer for Pauses {
    fn pause(&self, pause: Pause) {
        self.record(pause.duration.as_nanos() as u64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_round_up_by_at_most_one_part_in_32() {
        for nanos in (0..5000).chain([1 << 40, (1 << 40) - 1, u64::MAX]) {
            assert!(largest_in(bucket(nanos)) - nanos <= nanos / 32, "{nanos}");
        }
    }

    #[test]
    fn p99_ignores_the_longest_hundredth() {
        let pauses = Pauses::new();
        assert_eq!(pauses.count_p99_max(), (0, 0, 0));
        (0..198).map(|i| i % 50).chain([9000, 7000]).for_each(|nanos| pauses.record(nanos));
        assert_eq!(pauses.count_p99_max(), (200, 49, 9000));
    }
}
