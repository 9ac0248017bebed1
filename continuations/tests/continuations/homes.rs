//! Which tasks share a home, and how they take turns on it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use stackwalk::Carrier;

use crate::support::{Runtime, compact, descend, eventually, run};

fn home() -> u64 {
    Carrier::current().unwrap().stack_bounds().low.0 as u64
}

/// Starts a task that parks for good, `depth` frames deep, and gives its home.
fn settle(runtime: &Runtime, depth: usize) -> u64 {
    let (answer, never) = (runtime.channel(1), runtime.channel(0));
    let reply = Arc::clone(&answer);
    runtime
        .go(move |_| _ = descend(depth, 1, &mut || reply.send(home()).and_then(|()| never.recv())));
    answer.recv().unwrap()
}

#[test]
#[cfg_attr(feature = "sanitizer", ignore = "the sanitizer makes every stack deep")]
fn deep_task_keeps_its_home_from_later_ones() {
    run(compact(1, 4), |runtime| {
        let deep = settle(runtime, 200);
        assert!((0..20).all(|_| settle(runtime, 0) != deep));
    });
}

#[test]
#[cfg_attr(feature = "sanitizer", ignore = "the sanitizer makes every stack deep")]
fn busy_task_keeps_its_home_from_later_ones() {
    run(compact(1, 4), |runtime| {
        let (busy, slices) = (runtime.channel(1), Arc::new(AtomicU64::new(0)));
        let (reply, count) = (Arc::clone(&busy), Arc::clone(&slices));
        runtime.go(move |runtime| {
            reply.send(home()).unwrap();
            loop {
                if Carrier::current().unwrap().take_yield_request() {
                    runtime.yield_now();
                    count.fetch_add(1, SeqCst);
                }
            }
        });
        let busy = busy.recv().unwrap();
        eventually("it proves busy", || slices.load(SeqCst) > 10);
        assert!((0..20).all(|_| settle(runtime, 0) != busy));
    });
}

#[test]
#[cfg_attr(feature = "sanitizer", ignore = "the sanitizer makes every stack deep")]
fn spare_homes_are_mapped_only_once_the_others_are_reserved_and_are_then_shared_too() {
    for (depth, expected) in [(0, 2), (200, 5)] {
        run(compact(1, 2).spare_homes(3), |runtime| {
            let homes =
                std::collections::BTreeSet::from_iter((0..20).map(|_| settle(runtime, depth)));
            assert_eq!(homes.len(), expected, "at depth {depth}");
        });
    }
}

/// Without a request to yield, it would wait out a slice of a minute.
#[test]
fn woken_task_gets_its_home_from_a_busy_one_at_once_and_that_is_counted() {
    const SLICE: Duration = Duration::from_secs(60);
    let began = Instant::now();
    run(compact(3, 2).time_slice(SLICE), |runtime| {
        let (gate, done) = (runtime.channel(0), runtime.channel(0));
        let (from, to) = (Arc::clone(&gate), Arc::clone(&done));
        runtime.go(move |_| while from.recv().and_then(|value| to.send(value)).is_ok() {});
        runtime.await_channel_waiters(1);
        // One of these has the first one's home.
        for _ in 0..2 {
            let is_running = Arc::new(AtomicBool::new(false));
            let running = Arc::clone(&is_running);
            runtime.go(move |runtime| {
                running.store(true, SeqCst);
                loop {
                    runtime.poll();
                }
            });
            eventually("it runs", || is_running.load(SeqCst));
        }
        let before = runtime.sharing();
        gate.send(7).unwrap();
        assert_eq!(done.recv(), Ok(7));
        assert!(began.elapsed() < SLICE, "it waited for the slice to end");
        let after = runtime.sharing();
        assert!(after.waits > before.waits && after.copies > before.copies, "{before:?} {after:?}");
    });
}
