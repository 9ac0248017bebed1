//! Past its budget the cache reclaims, then evicts, then refuses.

use crate::support::*;
use codecache::{CodeCache, Config, Entry, Error, Reclaimer};
use stackwalk::internal::DirtyStacks;

const BODY: usize = 1000;

fn small_cache() -> CodeCache {
    cache_with(|config| config.capacity = 64 << 10)
}

fn try_define(cache: &CodeCache, evictable: bool) -> Result<Entry<Host>, Error> {
    let entry = cache.entry();
    entry.set_evictable(evictable);
    publish(cache, &entry, host_region(cache, BODY)?);
    Ok(entry)
}

#[test]
fn full_cache_reclaims_before_it_refuses() {
    let cache = small_cache();
    let entry = cache.entry();
    for _ in 0..1000 {
        publish(&cache, &entry, host_region(&cache, BODY).unwrap());
    }
    assert!(cache.stats().peak_bytes <= 64 << 10 && cache.stats().freed > 900);
}

#[test]
fn full_cache_refuses_with_everything_intact_and_recovers() {
    let cache = small_cache();
    let mut entries = Vec::from_iter(std::iter::from_fn(|| try_define(&cache, false).ok()));
    assert_eq!(entries.len(), 64);
    assert!(matches!(try_define(&cache, false), Err(Error::Full { requested: BODY, .. })));
    cache.attach(|_| entries.iter().for_each(|entry| inside(entry, || ()))).unwrap();
    entries.pop();
    try_define(&cache, false).unwrap();
}

#[test]
fn hot_code_outlives_ten_times_the_capacity_of_cold_code() {
    let cache = small_cache();
    let hot: Vec<_> = (0..8).map(|_| try_define(&cache, true).unwrap()).collect();
    let bodies: Vec<_> = hot.iter().map(Entry::body).collect();
    let run = |_| {
        let cold = (0..640).map(|_| {
            hot.iter().for_each(|entry| inside(entry, || ()));
            try_define(&cache, true).unwrap()
        });
        cold.collect::<Vec<_>>()
    };
    let cold = cache.attach(run).unwrap();
    assert_eq!(Vec::from_iter(hot.iter().map(Entry::body)), bodies);
    assert!(!cold[0].has_body() && cold[639].has_body() && cache.stats().evicted > 570);
}

#[test]
fn request_that_eviction_cannot_meet_evicts_nothing() {
    let cache = small_cache();
    let _entries: Vec<_> = (0..60).map(|i| try_define(&cache, i >= 50).unwrap()).collect();
    for len in [32 << 10, 64 << 10, usize::MAX] {
        assert!(matches!(cache.reserve(len, 16), Err(Error::Full { .. })));
    }
    assert_eq!(cache.stats().evicted, 0);
}

#[test]
fn eviction_passes_over_a_body_with_a_frame_in_it() {
    let cache = small_cache();
    let first = try_define(&cache, true).unwrap();
    let run = |_| {
        let mut green = parked_in(&cache, &first);
        let _rest: Vec<_> = (0..200).map(|_| try_define(&cache, true).unwrap()).collect();
        assert_eq!((first.has_body(), first.versions()), (true, 1));
        assert!(green.resume());
    };
    cache.attach(run).unwrap();
}

#[test]
fn retired_bytes_past_the_threshold_start_a_cycle() {
    let cache = cache_with(|config| config.threshold = Some(10 * BODY));
    let entry = cache.entry();
    for _ in 0..100 {
        publish(&cache, &entry, host_region(&cache, BODY).unwrap());
        assert!(entry.versions() <= 11);
    }
    assert_eq!(cache.stats().cycles, 9);
}

/// With its deadline of minutes, this would not end if `reserve` waited.
#[test]
fn cycle_that_is_only_due_waits_for_no_carrier_and_ends_once_that_one_has_answered() {
    for reclaimer in RECLAIMERS {
        let cache = cache_with(|c| {
            (c.reclaimer, c.threshold, c.interrupts) = (reclaimer, Some(10 * BODY), None)
        });
        let entry = cache.entry();
        let redefine = |times| {
            (0..times).for_each(|_| _ = publish(&cache, &entry, host_region(&cache, BODY).unwrap()))
        };
        cache.attach(|_| elsewhere(|| redefine(35))).unwrap();
        assert_eq!(cache.stats().freed, 0);
        match reclaimer {
            Reclaimer::Concurrent => {
                redefine(1);
                assert_eq!((cache.stats().freed, cache.stats().failed_cycles), (10, 0));
            }
            _ => {
                redefine(10);
                assert_eq!((cache.stats().freed, cache.stats().failed_cycles), (40, 3));
            }
        }
    }
}

#[test]
fn cycle_that_is_only_due_waits_for_no_other_walk() {
    let cache = cache_with(|config| config.threshold = Some(1));
    let entry = defined(&cache);
    let walk =
        DirtyStacks::new(cache.registry()).begin(&cache.walk_options(), None).unwrap().unwrap();
    (0..3).for_each(|_| _ = define(&cache, &entry));
    drop(walk);
    (0..2).for_each(|_| drop(region(&cache)));
    assert_eq!((cache.stats().freed, cache.stats().failed_cycles), (3, 0));
}

#[test]
fn limits_are_named() {
    for capacity in [0, Config::MAX_CAPACITY + 1] {
        let mut config = Config::default();
        config.capacity = capacity;
        let error = CodeCache::new(config).unwrap_err().to_string();
        assert!(error.contains("1 KiB and 1 GiB"), "{error}");
    }
    let cache = cache();
    assert!(matches!(cache.reserve(8, 24), Err(Error::Alignment(24))));
    assert_eq!(cache.reserve(8, 4096).unwrap().address().0 % 4096, 0);
}
