//! How long [`CodeCache::advance`] takes, in cycles that have much to mark and much to free.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use codecache::{CodeCache, Config, Slice};
use exuvia_benches::{ParkedStacks, install, returning_code};

const CYCLES: usize = 30;
const FRAMES_PER_STACK: u32 = 8;
const BODIES_PER_CYCLE: usize = 2_000;

pub(super) fn run(stacks: usize, budget: Duration) -> Result<()> {
    let mut config = Config::default();
    // Or `reserve` would run whole cycles of its own.
    config.threshold = None;
    let cache = CodeCache::new(config)?;
    let (entry, code) = (cache.entry(), returning_code(256));

    let mut slices = Vec::new();
    cache.attach(|carrier| -> Result<()> {
        let mut parked = ParkedStacks::new(&cache, carrier, stacks, FRAMES_PER_STACK)?;
        for _ in 0..CYCLES {
            parked.run_each(carrier);
            for _ in 0..BODIES_PER_CYCLE {
                install(&cache, &entry, &code)?;
            }
            let cycle = loop {
                let began = Instant::now();
                let slice = cache.advance(budget)?;
                slices.push(began.elapsed());
                if let Slice::Finished(cycle) = slice {
                    break cycle;
                }
            };
            ensure!(cycle.stacks_walked >= stacks, "{cycle:?} left out stacks that ran");
            ensure!(cycle.freed > BODIES_PER_CYCLE / 2, "{cycle:?} left dead bodies");
        }
        Ok(())
    })??;

    slices.sort();
    for (name, percent) in [("median_ns", 50), ("p99_ns", 99), ("max_ns", 100)] {
        println!("{name} {}", slices[(slices.len() * percent).div_ceil(100) - 1].as_nanos());
    }
    Ok(())
}
