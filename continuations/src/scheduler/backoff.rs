//! What a native thread does on a channel before it asks to be woken.
//!
//! It spins, in case the other side is about to come. Or it *naps*, unannounced, so that the other side moves many
//! values with no system call. A nap is free only if that side is still at work when it ends, which it is not if it
//! waits for an answer or for room. So naps that find it idle grow rare.

use std::hint;
use std::time::{Duration, Instant};

const SPIN: Duration = Duration::from_micros(5);
/// The kernel's timer slack comes on top.
const NAP: Duration = Duration::from_micros(20);
/// How long the other side has, after a nap, to show that it is at work.
const GLANCE: Duration = Duration::from_micros(2);
/// A smaller buffer fills before any nap is over.
const BATCHING_CAPACITY: usize = 64;
/// At worst one wait in two to this power is a nap.
const MOST_MISSES: u8 = 10;

/// How one channel's naps have gone.
#[derive(Default)]
pub(super) struct Naps {
    waits_to_skip: u16,
    misses_in_a_row: u8,
}

impl Naps {
    /// Says whether this wait is to be a nap.
    pub(super) fn take_turn(&mut self, capacity: usize) -> bool {
        let is_due = self.waits_to_skip == 0;
        self.waits_to_skip = self.waits_to_skip.saturating_sub(1);
        is_due && capacity >= BATCHING_CAPACITY
    }

    pub(super) fn note(&mut self, has_paid: bool) {
        self.misses_in_a_row = if has_paid { 0 } else { MOST_MISSES.min(self.misses_in_a_row + 1) };
        self.waits_to_skip = (1 << self.misses_in_a_row) - 1;
    }
}

pub(super) fn spin(is_over: impl Fn() -> bool) {
    spin_for(SPIN, is_over);
}

fn spin_for(time: Duration, is_over: impl Fn() -> bool) {
    let began = Instant::now();
    while !is_over() && began.elapsed() < time {
        hint::spin_loop();
    }
}

/// Says whether the number of `buffered` values is still changing afterwards.
pub(super) fn nap(buffered: impl Fn() -> usize) -> bool {
    stackwalk::blocking(|| stackwalk::internal::sleep(NAP));
    let on_waking = buffered();
    spin_for(GLANCE, || false);
    buffered() != on_waking
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn naps_that_do_not_pay_grow_rare_and_one_that_does_brings_them_back() {
        let mut naps = Naps::default();
        let mut count = |waits, has_paid| {
            (0..waits)
                .filter(|_| {
                    naps.take_turn(BATCHING_CAPACITY).then(|| naps.note(has_paid)).is_some()
                })
                .count()
        };
        assert_eq!(count(100, true), 100);
        assert_eq!(count(10 * 1024, false), 10 + 9);
        assert!(count(1024 + 100, true) >= 100);
        assert!(!naps.take_turn(BATCHING_CAPACITY - 1));
    }
}
