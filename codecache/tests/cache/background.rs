//! A background thread runs the cycles that are due, and only those, for as long as it is kept.

use crate::support::*;
use codecache::{CodeCache, Config};
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, ThreadId};
use std::time::Duration;

fn eager_caches() -> impl Iterator<Item = CodeCache> {
    testkit::WALKERS.into_iter().map(|walker| {
        let mut config = Config::default();
        (config.walker, config.threshold) = (walker, Some(1));
        CodeCache::new(config).unwrap()
    })
}

/// Retires a new body. The thread that frees it calls `then`, and sends its own id.
fn retire_one(cache: &CodeCache, mut then: impl FnMut() + Send + 'static) -> Receiver<ThreadId> {
    let (sender, freed_by) = mpsc::channel();
    let mut body = region(cache);
    body.attach(OnDrop(move || {
        then();
        let _ = sender.send(thread::current().id());
    }));
    publish(cache, &cache.entry(), body);
    freed_by
}

#[test]
fn background_thread_runs_one_cycle_each_time_that_one_is_due() {
    for cache in eager_caches() {
        let background = cache.reclaim_in_background().unwrap();
        for _ in 0..20 {
            assert_ne!(retire_one(&cache, || ()).recv().unwrap(), thread::current().id());
        }
        drop(background);
        assert_eq!(cache.stats().cycles, 20);
    }
}

#[test]
fn reserving_leaves_a_due_cycle_to_the_background_thread_even_if_that_is_busy() {
    for cache in eager_caches() {
        let _background = cache.reclaim_in_background().unwrap();
        let ((arrive, arrived), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
        retire_one(&cache, move || _ = (arrive.send(()), released.recv()));
        arrived.recv().unwrap();
        let freed_by = retire_one(&cache, || ());
        drop(region(&cache));
        assert_eq!(cache.stats().cycles, 1);
        drop(release);
        assert_ne!(freed_by.recv().unwrap(), thread::current().id());
    }
}

#[test]
fn reserving_runs_the_due_cycles_again_once_the_last_background_thread_has_gone() {
    for cache in eager_caches() {
        let [first, second] = [(); 2].map(|()| cache.reclaim_in_background().unwrap());
        drop(first);
        assert_ne!(retire_one(&cache, || ()).recv().unwrap(), thread::current().id());
        drop(second);
        let freed_by = retire_one(&cache, || ());
        drop(region(&cache));
        assert_eq!(freed_by.try_recv(), Ok(thread::current().id()));
    }
}

#[test]
fn background_thread_can_drop_its_own_handle() {
    for cache in eager_caches() {
        let mut background = Some(cache.reclaim_in_background().unwrap());
        retire_one(&cache, move || drop(background.take())).recv().unwrap();
    }
}

#[test]
fn background_cycle_that_fails_is_tried_again() {
    let cache = cache_with(|config| {
        (config.threshold, config.deadline, config.interrupts) =
            (Some(1), Duration::from_millis(10), None);
    });
    let _background = cache.reclaim_in_background().unwrap();
    let stay_away = |_| {
        let freed_by = retire_one(&cache, || ());
        while cache.stats().failed_cycles == 0 {
            thread::sleep(Duration::from_millis(1));
        }
        freed_by
    };
    cache.attach(stay_away).unwrap().recv().unwrap();
}

#[test]
fn background_thread_comes_back_for_code_that_was_in_use() {
    let cache = cache_with(|config| config.threshold = Some(1));
    let _background = cache.reclaim_in_background().unwrap();
    let (entry, mut body, (sender, freed)) = (cache.entry(), region(&cache), mpsc::channel());
    body.attach(OnDrop(move || sender.send(()).unwrap()));
    publish(&cache, &entry, body);
    let green = cache.attach(|_| parked_in(&cache, &entry)).unwrap();
    entry.retire();
    while cache.stats().cycles == 0 {
        thread::sleep(Duration::from_millis(1));
    }
    drop(green);
    freed.recv().unwrap();
}

#[test]
fn background_thread_runs_a_cycle_that_was_due_before_it_started() {
    for cache in eager_caches() {
        let freed_by = retire_one(&cache, || ());
        let _background = cache.reclaim_in_background().unwrap();
        assert_ne!(freed_by.recv().unwrap(), thread::current().id());
    }
}

#[test]
fn reserving_comes_back_for_what_a_cycle_has_left() {
    let cache = cache_with(|config| config.threshold = Some(1000));
    let entry = cache.entry();
    publish(&cache, &entry, host_region(&cache, 1000).unwrap());
    let pin = entry.pin();
    entry.retire();
    assert_eq!(freed(&cache), 0);
    drop(pin);
    let _regions = [(); 2].map(|()| host_region(&cache, 1000).unwrap());
    assert_eq!((entry.versions(), cache.stats().cycles), (0, 2));
}

#[test]
fn awaiting_invalidations_does_not_put_off_a_cycle() {
    let cache = cache_with(|config| config.threshold = Some(1000));
    let entry = cache.entry();
    for _ in 0..100 {
        define(&cache, &entry);
        entry.invalidate().unwrap();
        cache.await_invalidations().unwrap();
        assert!(entry.versions() < 20);
    }
}

#[test]
fn body_is_counted_as_invalidated_though_retiring_it_makes_a_cycle_due() {
    let cache = cache_with(|config| config.threshold = Some(1));
    let (_background, entry) = (cache.reclaim_in_background().unwrap(), cache.entry());
    for _ in 0..500 {
        assert!(cache.invalidate(define(&cache, &entry)).unwrap());
    }
}
