//! What a run did.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use codecache::Observer;
use stackwalk::Pause;

use crate::machine::Machine;

/// The counters of a [`Vm`](crate::Vm). It displays as a summary, and serialises with these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Tasks started by `spawn`.
    pub tasks_spawned: u64,
    /// Bodies put in the cache.
    pub bodies_compiled: u64,
    /// Bodies that stopped being their function's current one.
    pub bodies_retired: u64,
    /// Of those, the ones retired to make room.
    pub bodies_evicted: u64,
    /// Bodies whose memory was reclaimed.
    pub bodies_freed: u64,
    /// Cycles that ran to their end.
    pub cycles: u64,
    /// Cycles that could not reach a carrier, and so freed nothing.
    pub cycles_failed: u64,
    /// Stacks that cycles walked.
    pub stacks_walked: u64,
    /// The most bytes of code held at once.
    pub code_bytes_peak: u64,
    /// Stretches in which reclamation kept a carrier from guest code.
    pub pauses: u64,
    /// The 99th percentile of their lengths, rounded up by at most one part in 32.
    pub pause_p99_ns: u64,
    /// The longest of them.
    pub pause_max_ns: u64,
}

impl Stats {
    pub(crate) fn gather(machine: &Machine, pauses: &Pauses) -> Self {
        let cache = machine.cache.stats();
        let (pauses, pause_p99_ns, pause_max_ns) = pauses.count_p99_max();
        Self {
            tasks_spawned: machine.scheduler.tasks_spawned(),
            bodies_compiled: cache.installed,
            bodies_retired: cache.retired,
            bodies_evicted: cache.evicted,
            bodies_freed: cache.freed,
            cycles: cache.cycles,
            cycles_failed: cache.failed_cycles,
            stacks_walked: cache.stacks_walked,
            code_bytes_peak: cache.peak_bytes as u64,
            pauses,
            pause_p99_ns,
            pause_max_ns,
        }
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { bodies_compiled, bodies_retired, bodies_freed, bodies_evicted, .. } = self;
        let Self { tasks_spawned, cycles, cycles_failed, stacks_walked, pauses, .. } = self;
        let [p99, max] = [self.pause_p99_ns, self.pause_max_ns].map(Duration::from_nanos);
        writeln!(f, "tasks   {tasks_spawned} spawned")?;
        writeln!(
            f,
            "bodies  {bodies_compiled} compiled, {bodies_retired} retired, {bodies_freed} freed, \
             {bodies_evicted} evicted"
        )?;
        writeln!(f, "code    {} bytes at the peak", self.code_bytes_peak)?;
        writeln!(f, "cycles  {cycles} run, {cycles_failed} failed, {stacks_walked} stacks walked")?;
        write!(f, "pauses  {pauses}, p99 {p99:.1?}, longest {max:.1?}")
    }
}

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

    fn count_p99_max(&self) -> (u64, u64, u64) {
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
