//! Time towards a deadline, less that for which the whole process stood still.

use std::time::{Duration, Instant};

/// A stopped process, a frozen container and a suspended machine make no thread late. The walker cannot see those, but
/// it stands still too. So a long gap between two of its readings counts for little.
#[derive(Debug)]
pub(crate) struct Stopwatch {
    last: Instant,
    elapsed: Duration,
}

impl Stopwatch {
    pub(crate) fn start() -> Self {
        Self { last: Instant::now(), elapsed: Duration::ZERO }
    }

    /// The caller meant to read it again within `longest_gap`.
    pub(crate) fn read(&mut self, longest_gap: Duration) -> Duration {
        let before = std::mem::replace(&mut self.last, Instant::now());
        self.elapsed += (self.last - before).min(longest_gap);
        self.elapsed
    }
}
