//! Cycles against threads that run, block and switch meanwhile, with each reclaimer and each walker.

use crate::support::*;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;
use testkit::WALKERS;

/// Enters a body on a new carrier, under `depth` coroutines, and repeats `step` there while the body
/// is retired and cycles run.
fn assert_kept_while_repeating(depth: usize, step: fn()) {
    fn nested(cache: &codecache::CodeCache, depth: usize, work: Box<dyn FnOnce()>) {
        let Some(depth) = depth.checked_sub(1) else { return work() };
        let of_cache = cache.clone();
        assert!(Green::new(cache.registry(), move |_| nested(&of_cache, depth, work)).resume());
    }
    for cache in each_cache() {
        let (entry, stop) = (defined(&cache), Arc::new(AtomicBool::new(false)));
        let (entered, has_entered) = mpsc::channel();
        let stopped = stop.clone();
        let stay = move || {
            entered.send(()).unwrap();
            while !stopped.load(SeqCst) {
                step();
            }
        };
        let counts = thread::scope(|scope| {
            scope.spawn(|| {
                cache.attach(|_| inside(&entry, || nested(&cache, depth, Box::new(stay))))
            });
            has_entered.recv().unwrap();
            entry.retire();
            let counts = [freed(&cache), freed(&cache)];
            stop.store(true, SeqCst);
            counts
        });
        assert_eq!((counts, freed(&cache)), ([0, 0], 1), "{cache:?}");
    }
}

#[test]
fn frame_of_a_carrier_at_a_safepoint_is_kept() {
    (0..3).for_each(|depth| assert_kept_while_repeating(depth, || carrier().safepoint()));
}

#[test]
fn frame_of_a_carrier_that_keeps_blocking_is_kept() {
    let block = || stackwalk::blocking(thread::yield_now);
    (0..3).for_each(|depth| assert_kept_while_repeating(depth, block));
}

/// A body freed too early is a trap.
#[test]
fn plain_threads_survive_constant_redefinition() {
    for cache in each_cache() {
        let (entry, stop) = (defined(&cache), AtomicBool::new(false));
        let work = |_| {
            while !stop.load(SeqCst) {
                inside(&entry, || carrier().safepoint());
                inside(&entry, || inside(&entry, || stackwalk::blocking(thread::yield_now)));
            }
        };
        thread::scope(|scope| {
            (0..3).for_each(|_| _ = scope.spawn(|| cache.attach(work).unwrap()));
            redefine_300_times(&cache, &entry);
            stop.store(true, SeqCst);
        });
        cache.reclaim().unwrap();
        assert_eq!((cache.stats().freed, entry.versions()), (300, 1));
    }
}

#[test]
fn cycle_waits_neither_for_a_blocked_carrier_nor_for_one_that_has_exited() {
    for cache in each_cache() {
        let entry = defined(&cache);
        let ((entered, has_entered), (leave, may_leave)) = (mpsc::channel(), mpsc::channel::<()>());
        thread::scope(|scope| {
            let wait = move || {
                entered.send(()).unwrap();
                may_leave.recv().unwrap_err();
            };
            scope.spawn(|| cache.attach(|_| inside(&entry, || stackwalk::blocking(wait))).unwrap());
            has_entered.recv().unwrap();
            entry.retire();
            assert_eq!(freed(&cache), 0);
            drop(leave);
        });
        assert_eq!(freed(&cache), 1);
    }
}

#[test]
fn unreachable_carrier_is_named_and_the_next_cycle_loses_nothing() {
    for (reclaimer, walker) in RECLAIMERS.into_iter().flat_map(|it| WALKERS.map(|w| (it, w))) {
        let deadline = Duration::from_millis(5);
        let cache = cache_with(|c| {
            (c.reclaimer, c.walker, c.deadline, c.interrupts) = (reclaimer, walker, deadline, None)
        });
        let (held, dead) = (defined(&cache), defined(&cache));
        let _green = cache.attach(|_| parked_in(&cache, &held)).unwrap();
        held.retire();
        dead.retire();
        let ((attached, has_attached), (leave, may_leave)) =
            (mpsc::channel(), mpsc::channel::<()>());
        thread::scope(|scope| {
            let deaf = move |_| (attached.send(()), may_leave.recv());
            let thread = thread::Builder::new().name("deaf".into());
            thread.spawn_scoped(scope, || cache.attach(deaf).is_ok()).unwrap();
            has_attached.recv().unwrap();
            let error = cache.reclaim().unwrap_err().to_string();
            assert!(error.contains("carrier 1 (thread `deaf`, id "), "{error}");
            assert_eq!((cache.stats().freed, cache.stats().failed_cycles), (0, 1));
            drop(leave);
        });
        assert_eq!((freed(&cache), held.versions()), (1, 1));
    }
}

/// A body freed too early is a trap, so this ends in SIGTRAP if the protocol fails.
#[test]
fn migrating_continuations_survive_constant_redefinition() {
    for cache in each_cache() {
        let entry = defined(&cache);
        let stop = Arc::new(AtomicBool::new(false));
        let greens = (0..16).map(|_| {
            let (entry, stop) = (entry.clone(), stop.clone());
            Green::new(cache.registry(), move |park| {
                while !stop.load(SeqCst) {
                    inside(&entry, park);
                }
            })
        });
        let queue = Mutex::new(std::collections::VecDeque::from_iter(greens));
        let next = || queue.lock().unwrap().pop_front();
        thread::scope(|scope| {
            for _ in 0..3 {
                let run = |_| {
                    while let Some(mut green) = next() {
                        if !green.resume() {
                            queue.lock().unwrap().push_back(green);
                        }
                        stackwalk::blocking(thread::yield_now);
                    }
                };
                let cache = &cache;
                scope.spawn(move || cache.attach(run).unwrap());
            }
            redefine_300_times(&cache, &entry);
            stop.store(true, SeqCst);
        });
        cache.reclaim().unwrap();
        assert_eq!((cache.stats().freed, entry.versions()), (300, 1));
    }
}
