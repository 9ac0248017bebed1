//! Whatever a compiler declares, the cache takes it or gives an error. `tests/fuzz` checks the same properties.

#![cfg(not(loom))]

mod bench;
mod declarations;
#[cfg(unix)]
mod eh_frame;
#[cfg(unix)]
mod sections;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner, contextualize_config};
use std::cell::Cell;

/// `check` gives how many things were taken and how many refused, and there must be plenty of each.
fn holds(cases: u32, inputs: impl Strategy<Value = Vec<u8>>, check: fn(&[u8]) -> [u32; 2]) {
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..Config::default()
    };
    let counts = [Cell::new(0), Cell::new(0)];
    let outcome = TestRunner::new(contextualize_config(config)).run(&inputs, |input| {
        counts.iter().zip(check(&input)).for_each(|(total, count)| total.set(total.get() + count));
        Ok(())
    });
    outcome.unwrap();
    assert!(counts.iter().all(|it| it.get() > cases / 8), "taken and refused: {counts:?}");
}

#[test]
fn declaration_is_refused_if_and_only_if_it_breaks_a_rule_and_changes_only_its_own_bytes() {
    holds(1000, vec(any::<u8>(), 0..120), declarations::check);
}

#[test]
#[cfg(unix)]
fn eh_frame_is_refused_or_unwinds_as_it_says() {
    holds(2000, sections::damaged(), eh_frame::check);
}
