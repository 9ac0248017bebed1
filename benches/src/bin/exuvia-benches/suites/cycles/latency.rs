//! What a program's own work loses while one of its threads waits for cycles.

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use codecache::{Carrier, CodeCache, Config};
use exuvia_benches::{install, returning_code};

const BETWEEN_CYCLES: Duration = Duration::from_millis(5);
/// A request takes some tens of microseconds, and reaches a safepoint about once in each.
const STEPS_PER_REQUEST: u32 = 32;
const WORK_PER_STEP: u32 = 1_000;

pub(super) fn run(workers: usize, cycles: u64, make_way_after: Option<Duration>) -> Result<()> {
    let mut config = Config::default();
    config.make_way_after = make_way_after;
    let cache = CodeCache::new(config)?;
    let (entry, code, is_over) = (cache.entry(), returning_code(64), AtomicBool::new(false));
    let free_in_turn = || {
        let mut times = Vec::new();
        for _ in 0..cycles {
            install(&cache, &entry, &code)?;
            entry.retire();
            thread::sleep(BETWEEN_CYCLES);
            let began = Instant::now();
            cache.reclaim()?;
            times.push(began.elapsed());
        }
        anyhow::Ok(times)
    };

    let began = Instant::now();
    let (cycle_times, served) = thread::scope(|scope| {
        let spawn = |_| scope.spawn(|| cache.attach(|carrier| serve(carrier, &is_over)));
        let threads = Vec::from_iter((0..workers).map(spawn));
        let times = free_in_turn();
        is_over.store(true, Relaxed);
        let served = threads.into_iter().map(|it| it.join().expect("a worker does not panic"));
        (times, served.collect::<Result<Vec<_>, _>>())
    });
    let (took, mut requests) = (began.elapsed(), served?.concat());
    ensure!(cache.stats().freed > cycles / 2, "the cycles left dead bodies");
    ensure!(!requests.is_empty(), "no request was served");

    cycle_times?.iter().for_each(|time| println!("cycle_ns {}", time.as_nanos()));
    requests.sort();
    for (name, per_thousand) in [("p99_ns", 990), ("p999_ns", 999)] {
        println!(
            "{name} {}",
            requests[(requests.len() * per_thousand).div_ceil(1000) - 1].as_nanos()
        );
    }
    println!("request_ns {}", took.as_nanos() as f64 / requests.len() as f64);
    Ok(())
}

/// Gives the time that each request took.
fn serve(carrier: Carrier, is_over: &AtomicBool) -> Vec<Duration> {
    let (mut times, mut last) = (Vec::with_capacity(1 << 18), Instant::now());
    while !is_over.load(Relaxed) {
        for _ in 0..STEPS_PER_REQUEST {
            black_box((0..WORK_PER_STEP).fold(1_u32, |x, n| black_box(x).wrapping_mul(31) ^ n));
            carrier.safepoint();
        }
        let now = Instant::now();
        times.push(now - std::mem::replace(&mut last, now));
    }
    times
}
