//! A resume and a suspend, with and without a registry that tracks the stack.

use std::hint::black_box;
use std::time::Instant;

use anyhow::Result;
use continuations::Resumed;
use corosensei::CoroutineResult;
use exuvia_benches::{bare_counter, tracked_counter};
use stackwalk::Registry;

pub(super) fn tracked(trips: u64) -> Result<()> {
    let registry = Registry::new();
    let mut counter = tracked_counter(&registry)?;
    Ok(registry.attach(|carrier| {
        time_trips(trips, |count| match counter.resume(carrier, count) {
            Resumed::Suspended(count) | Resumed::Returned(count) => count,
        });
    })?)
}

pub(super) fn bare(trips: u64) {
    let mut counter = bare_counter();
    time_trips(trips, |count| match counter.resume(count) {
        CoroutineResult::Yield(count) | CoroutineResult::Return(count) => count,
    });
}

#[inline(never)]
fn time_trips(trips: u64, mut trip: impl FnMut(u64) -> u64) {
    let began = Instant::now();
    let count = (0..black_box(trips)).fold(0, |count, _| trip(count));
    println!("trip_ns {}", began.elapsed().as_nanos() as f64 / trips as f64);
    println!("{count}");
}
