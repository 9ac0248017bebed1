//! Microbenchmarks of the libraries' hot paths: `cargo bench -p exuvia-benches`.

use std::hint::black_box;
use std::ops::ControlFlow;
use std::time::Duration;

use codecache::{CodeAddr, CodeCache, Config};
use criterion::{Criterion, Throughput};
use exuvia_benches::{ParkedStacks, bare_counter, install, returning_code, tracked_counter};
use stackwalk::{Registry, WalkOptions, Walker};

fn cache() -> CodeCache {
    CodeCache::new(Config::default()).unwrap()
}

fn mount_and_unmount(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("mount and unmount");
    let registry = Registry::new();
    let (mut tracked, mut bare) = (tracked_counter(&registry).unwrap(), bare_counter());
    let measure = |carrier| {
        group.bench_function("tracked", |b| b.iter(|| tracked.resume(carrier, 1)));
        group.bench_function("bare corosensei", |b| b.iter(|| bare.resume(1)));
    };
    registry.attach(measure).unwrap();
}

fn call(criterion: &mut Criterion) {
    extern "C" fn nothing() {}

    let mut group = criterion.benchmark_group("call");
    let cache = cache();
    let entry = cache.entry();
    install(&cache, &entry, &returning_code(4)).unwrap();
    let measure = |carrier| {
        group.bench_function("through an entry", |b| {
            b.iter(|| black_box(&entry).call(carrier, ()).unwrap());
        });
        group.bench_function("through a function pointer", |b| {
            b.iter(|| black_box(nothing as extern "C" fn())());
        });
    };
    cache.attach(measure).unwrap();
}

fn lookup(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("PC lookup");
    let code = returning_code(256);
    for bodies in [100, 100_000] {
        let cache = cache();
        let entries: Vec<_> = (0..bodies).map(|_| cache.entry()).collect();
        entries.iter().for_each(|entry| install(&cache, entry, &code).unwrap());
        // A stride that is prime to the count visits every body, and defeats the prefetcher.
        let pcs: Vec<_> = (0..bodies)
            .map(|n| CodeAddr(entries[n * 7919 % bodies].cell().load().0 + n % code.len()))
            .collect();
        let mut pcs = pcs.iter().cycle();
        group.bench_function(format!("among {bodies} bodies"), |b| {
            b.iter(|| cache.lookup(*pcs.next().unwrap()).unwrap());
        });
    }
}

/// Each install retires the body before, so the cycles that free those are part of its cost.
fn installs(criterion: &mut Criterion) {
    const BATCH: u64 = 256;
    let mut group = criterion.benchmark_group("install 256 bytes");
    let (cache, code) = (cache(), returning_code(256));
    let entries: Vec<_> = (0..BATCH).map(|_| cache.entry()).collect();

    group.throughput(Throughput::Elements(1));
    group.bench_function("alone", |b| b.iter(|| install(&cache, &entries[0], &code).unwrap()));
    group.throughput(Throughput::Elements(BATCH));
    group.bench_function(format!("a batch of {BATCH}"), |b| {
        b.iter(|| {
            let mut batch = cache.batch();
            for entry in &entries {
                let mut region = cache.reserve(code.len(), 16).unwrap();
                region.write(0, &code).unwrap();
                // SAFETY: the code returns at once.
                unsafe { batch.add(entry, region) };
            }
            batch.publish().unwrap();
        });
    });
}

fn walkers(criterion: &mut Criterion) {
    const STACKS: usize = 1_000;
    let mut group = criterion.benchmark_group(format!("walk {STACKS} stacks"));
    group.throughput(Throughput::Elements(STACKS as u64));
    for frames in [4, 64] {
        let cache = cache();
        let parked = cache.attach(|carrier| ParkedStacks::new(&cache, carrier, STACKS, frames));
        let _parked = parked.unwrap().unwrap();
        for walker in [Walker::Precise, Walker::Conservative] {
            let options = WalkOptions::new(cache.code_range(), walker);
            group.bench_function(format!("{walker:?}, {frames} frames each"), |b| {
                b.iter(|| assert!(count_frames(&cache, &options) >= STACKS * frames as usize));
            });
        }
    }
}

fn count_frames(cache: &CodeCache, options: &WalkOptions) -> usize {
    let mut found = 0;
    let walked = cache.registry().walk_all_stack_frames(options, |_, frames| {
        found += frames.len();
        ControlFlow::Continue(())
    });
    walked.map(|()| found).unwrap()
}

fn main() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2))
        .nresamples(10_000)
        .configure_from_args();
    for benchmark in [mount_and_unmount, call, lookup, installs, walkers] {
        benchmark(&mut criterion);
    }
    criterion.final_summary();
}
