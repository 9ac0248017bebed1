//! Caches that share one registry.

use crate::support::*;
use codecache::stackwalk::{Pause, Registry};
use codecache::{CodeCache, Observer, Slice};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

fn beside(other: &CodeCache) -> CodeCache {
    let (registry, walker) = (other.registry().clone(), other.walk_options().walker);
    cache_with(|config| (config.registry, config.walker) = (Some(registry), walker))
}

fn walked(cache: &CodeCache) -> usize {
    cache.reclaim().unwrap().stacks_walked
}

#[test]
fn each_cache_walks_a_stack_once_for_each_time_that_it_has_run() {
    let first = cache();
    let for_ever = |park: &dyn Fn()| loop {
        park()
    };
    let mut greens = Vec::from_iter((0..200).map(|_| Green::new(first.registry(), for_ever)));
    let mut run = |part: std::ops::Range<usize>| {
        first.attach(|_| greens[part].iter_mut().for_each(|green| _ = green.resume())).unwrap()
    };
    run(0..200);
    assert_eq!(walked(&first), 200);
    let (second, third) = (beside(&first), beside(&first));
    assert_eq!([walked(&second), walked(&second), walked(&first)], [200, 0, 0]);
    run(60..70);
    assert_eq!(walked(&first), 10);
    run(65..130);
    assert_eq!([walked(&second), walked(&first), walked(&third)], [70, 65, 200]);
    assert_eq!([&first, &second, &third].map(walked), [0, 0, 0]);
}

#[test]
fn one_reported_switch_keeps_and_then_frees_the_code_of_both() {
    for first in each_cache() {
        let second = beside(&first);
        let entries = [defined(&first), defined(&second)];
        let [outer, inner] = entries.clone();
        let mut green = Green::new(first.registry(), move |park| {
            park();
            inside(&outer, || inside(&inner, park));
        });
        let counts = || [freed(&first), freed(&second)];
        assert_eq!((second.attach(|_| green.resume()).unwrap(), counts()), (false, [0, 0]));
        assert!(!first.attach(|_| green.resume()).unwrap());
        entries.iter().for_each(|entry| _ = entry.retire());
        assert_eq!(counts(), [0, 0]);
        assert_eq!((second.attach(|_| green.resume()).unwrap(), counts()), (true, [1, 1]));
    }
}

#[test]
fn stack_that_another_cache_has_cleaned_is_reported_if_it_is_mounted_during_a_cycle() {
    let first = cache();
    let second = beside(&first);
    let entry = defined(&second);
    let _ahead =
        first.attach(|_| Vec::from_iter((0..300).map(|_| parked_in(&first, &defined(&first)))));
    let (of_entry, of_second) = (entry.clone(), second.clone());
    let mut green = Green::new(first.registry(), move |park| {
        inside(&of_entry, || {
            park();
            while of_second.advance(Duration::ZERO).unwrap() == Slice::Unfinished {}
            assert_eq!(of_entry.versions(), 1);
        })
    });
    assert!(!first.attach(|_| green.resume()).unwrap());
    entry.retire();
    walked(&first);
    assert_eq!(second.advance(Duration::ZERO).unwrap(), Slice::Unfinished);
    assert!(first.attach(|_| green.resume()).unwrap());
}

#[test]
fn slices_of_one_cache_get_past_a_cycle_that_the_other_has_left() {
    let first = cache();
    let second = beside(&first);
    let entry = defined(&first);
    let _greens = first.attach(|_| Vec::from_iter((0..500).map(|_| parked_in(&first, &entry))));
    drop((defined(&first), defined(&second)));
    assert_eq!(first.advance(Duration::ZERO).unwrap(), Slice::Unfinished);
    let mut slices = 1;
    while second.advance(Duration::ZERO).unwrap() == Slice::Unfinished {
        slices += 1;
    }
    assert!(slices > 8, "each slice did a part of one cycle or the other, in {slices}");
    assert_eq!([&first, &second].map(|cache| cache.stats().freed), [0, 1]);
    assert!(matches!(first.advance(Duration::MAX).unwrap(), Slice::Finished(it) if it.freed == 1));
}

#[test]
fn observer_hears_of_pauses_in_a_registry_that_the_cache_did_not_make() {
    #[derive(Default)]
    struct Pauses(AtomicUsize);
    impl Observer for Pauses {
        fn pause(&self, _: Pause) {
            self.0.fetch_add(1, SeqCst);
        }
    }
    let pauses = Arc::new(Pauses::default());
    let cache = cache_with(|c| {
        (c.registry, c.observers) = (Some(Registry::new()), vec![pauses.clone() as _])
    });
    let answer = |carrier: codecache::Carrier| {
        assert_eq!(elsewhere(|| cache.advance(Duration::ZERO)).unwrap(), Slice::Unfinished);
        carrier.safepoint();
    };
    cache.attach(answer).unwrap();
    assert_eq!(pauses.0.load(SeqCst), 1);
}

/// A body freed too early is a trap.
#[test]
fn coroutines_in_both_caches_survive_both_redefining_at_once() {
    for first in each_cache() {
        let second = beside(&first);
        let (entries, stop) =
            ([defined(&first), defined(&second)], Arc::new(AtomicBool::new(false)));
        let work = || {
            let green = |_| {
                let ([outer, inner], stop) = (entries.clone(), stop.clone());
                Green::new(first.registry(), move |park| {
                    while !stop.load(SeqCst) {
                        inside(&outer, || inside(&inner, park));
                    }
                })
            };
            let mut greens = Vec::from_iter((0..8).map(green));
            while !greens.is_empty() {
                first.attach(|_| greens.retain_mut(|green| !green.resume())).unwrap();
                thread::yield_now();
            }
        };
        thread::scope(|scope| {
            (0..2).for_each(|_| _ = scope.spawn(work));
            let other = scope.spawn(|| redefine_300_times(&second, &entries[1]));
            redefine_300_times(&first, &entries[0]);
            other.join().unwrap();
            stop.store(true, SeqCst);
        });
        for cache in [&first, &second] {
            cache.reclaim().unwrap();
            assert_eq!(cache.stats().freed, 300);
        }
    }
}
