//! The cache's counters.

/// A snapshot of the cache's counters. Bytes include each body's padding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Bodies ever published.
    pub installed: u64,
    /// Bodies ever retired, the evicted among them.
    pub retired: u64,
    /// Bodies ever retired to make room.
    pub evicted: u64,
    /// Bodies ever freed.
    pub freed: u64,
    /// Cycles that ran to their end.
    pub cycles: u64,
    /// Cycles that gave up on a carrier.
    pub failed_cycles: u64,
    /// Stacks that those cycles walked.
    pub stacks_walked: u64,
    /// Parked stacks known to hold code, as of the last cycle.
    pub summarised_stacks: usize,
    /// Bytes now reserved, current or retired.
    pub used_bytes: usize,
    /// The most that `used_bytes` has been.
    pub peak_bytes: usize,
    /// Bytes of code pages that have not gone back to the system.
    pub resident_bytes: usize,
}
