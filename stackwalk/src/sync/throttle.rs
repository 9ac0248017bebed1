//! Keeps some work to a share of the time.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Whoever does the work first asks whether it is open, and afterwards closes it for a multiple of that work's length.
#[derive(Debug)]
pub struct Throttle {
    origin: Instant,
    /// In nanoseconds from `origin`. Relaxed, and hidden from loom: a stale value only admits or delays one turn.
    closed_until: AtomicU64,
}

impl Default for Throttle {
    fn default() -> Self {
        Self { origin: Instant::now(), closed_until: 0.into() }
    }
}

impl Throttle {
    /// In nanoseconds, from a moment of its own.
    pub(crate) fn now(&self) -> u64 {
        self.origin.elapsed().as_nanos() as u64
    }

    pub fn is_open(&self) -> bool {
        self.now() >= self.closed_until.load(Relaxed)
    }

    /// Closes it for `rest`, or for that much longer.
    pub fn close_for(&self, rest: Duration) {
        let now = self.now();
        self.closed_until.update(Relaxed, Relaxed, |until| until.max(now) + rest.as_nanos() as u64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_opens_again_once_the_rests_have_passed() {
        let (throttle, rest) = (Throttle::default(), Duration::from_millis(5));
        assert!(throttle.is_open());
        (0..2).for_each(|_| throttle.close_for(rest));
        while !throttle.is_open() {}
        assert!(throttle.origin.elapsed() >= 2 * rest);
        throttle.close_for(Duration::from_hours(1));
        assert!(!throttle.is_open());
    }
}
