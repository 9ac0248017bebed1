//! Which bodies are cooled and evicted, and how many. Each cache here has room for 64.

use crate::support::*;
use codecache::{CodeCache, Entry, Error};
use std::time::Duration;

/// What a body takes, with its trap byte.
const SIZE: usize = 1 << 10;

fn small_cache() -> CodeCache {
    cache_with(|config| config.capacity = 64 * SIZE)
}

fn add(cache: &CodeCache, count: usize, evictable: bool) -> Vec<Entry<Host>> {
    let add_one = |_| {
        let entry = cache.entry();
        entry.set_evictable(evictable);
        publish(cache, &entry, host_region(cache, SIZE - 1).unwrap());
        entry
    };
    (0..count).map(add_one).collect()
}

fn is_cold(entry: &Entry<Host>) -> bool {
    entry.has_body() && entry.cell().load().0 == 0
}

#[test]
fn nothing_is_cooled_until_evictable_code_outgrows_half_of_its_room() {
    let cache = small_cache();
    let (_fixed, entries) = (add(&cache, 24, false), add(&cache, 20, true));
    assert!(!entries.iter().any(is_cold));
    let _one_more = add(&cache, 1, true);
    assert!(is_cold(&entries[0]) && !entries[1..].iter().any(is_cold));
}

#[test]
fn new_fallback_neither_revives_a_cold_body_nor_renews_a_warm_one() {
    let cache = small_cache();
    let spare = add(&cache, 2, false);
    let (fallback, entries) = (spare[0].cell().load(), add(&cache, 32, true));
    let led_to_fallback = || entries.iter().filter(|it| it.cell().load() == fallback).count();
    // SAFETY: it is a `Host` that stays current.
    entries[..2].iter().for_each(|entry| unsafe { entry.set_fallback(fallback) });
    assert_eq!((entries[0].cell().load(), led_to_fallback()), (fallback, 1));
    let _one_more = add(&cache, 1, true);
    assert_eq!(led_to_fallback(), 2);
}

#[test]
fn request_for_all_of_the_free_and_evictable_room_is_met() {
    let cache = small_cache();
    let _entries = (add(&cache, 48, false), add(&cache, 8, true));
    cache.reserve(16 * SIZE - 1, 16).unwrap();
    assert_eq!(cache.stats().evicted, 8);
}

/// Leaves a hole after each of 32 bodies.
fn riddled(cache: &CodeCache, evictable: bool) -> Vec<Entry<Host>> {
    let mut entries = add(cache, 64, false);
    entries = entries.into_iter().step_by(2).collect();
    entries.iter().for_each(|entry| entry.set_evictable(evictable));
    assert_eq!(freed(cache), 32);
    entries
}

#[test]
fn eviction_takes_only_the_oldest_body_that_makes_the_room() {
    let cache = small_cache();
    let entries = riddled(&cache, true);
    cache.reserve(2 * SIZE - 1, 16).unwrap();
    assert_eq!((entries.iter().position(Entry::has_body), cache.stats().evicted), (Some(1), 1));
}

#[test]
fn eviction_passes_over_older_bodies_that_lie_between_fixed_ones() {
    let cache = small_cache();
    let entries = add(&cache, 64, true);
    entries[..50].iter().step_by(4).for_each(|entry| entry.set_evictable(false));
    cache.reserve(4 * SIZE - 1, 16).unwrap();
    assert_eq!(Vec::from_iter((0..64).filter(|&n| !entries[n].has_body())), [49, 50, 51, 52]);
}

#[test]
fn nothing_is_evicted_if_no_choice_makes_the_room_and_the_error_says_what_is_in_the_way() {
    let cache = small_cache();
    let entries = add(&cache, 64, true);
    entries.iter().step_by(8).for_each(|entry| entry.set_evictable(false));
    let _pin = entries[1].pin();
    [1, 2].into_iter().for_each(|n| _ = entries[n].retire());
    let error = cache.reserve(8 * SIZE - 1, 16).unwrap_err();
    let Error::Full { free, largest_free, fixed, evictable, retained, .. } = error else {
        panic!("{error}")
    };
    assert_eq!(
        [free, largest_free, fixed, evictable, retained],
        [1, 1, 8, 54, 1].map(|n| n * SIZE)
    );
    assert_eq!(cache.stats().evicted, 0);
}

#[test]
fn body_that_is_in_use_is_not_evicted() {
    for reclaimer in RECLAIMERS {
        let cache =
            cache_with(|config| (config.capacity, config.reclaimer) = (64 * SIZE, reclaimer));
        let entries = add(&cache, 64, false);
        let evict = || {
            let (_parked, _pin) = (parked_in(&cache, &entries[1]), entries[2].pin());
            entries.iter().for_each(|entry| entry.set_evictable(true));
            cache.reserve(SIZE - 1, 16).unwrap();
        };
        cache.attach(|_| inside(&entries[0], evict)).unwrap();
        assert_eq!(Vec::from_iter((0..64).filter(|&n| !entries[n].has_body())), [3]);
    }
}

#[test]
fn bodies_that_call_each_other_are_evicted_together_or_not_at_all() {
    for evictable in [true, false] {
        let cache = small_cache();
        let [mut first, mut second] = [(); 2].map(|()| host_region(&cache, SIZE - 1).unwrap());
        first.calls(second.body()).and(second.calls(first.body())).unwrap();
        let ring = [(first, true), (second, evictable)].map(|(region, evictable)| {
            let entry = cache.entry();
            entry.set_evictable(evictable);
            publish(&cache, &entry, region);
            entry
        });
        let _fixed = add(&cache, 62, false);
        assert_eq!(cache.reserve(SIZE - 1, 16).is_ok(), evictable);
        assert_eq!(ring.each_ref().map(Entry::has_body), [!evictable; 2]);
    }
}

#[test]
fn compiles_are_admitted_freely_until_room_runs_short_and_again_once_it_is_plentiful() {
    let cache = small_cache();
    // Long enough that no scheduling delay outlasts the rest that follows.
    let compile = || cache.admit().map(|_admission| std::thread::sleep(Duration::from_millis(200)));
    let entries = add(&cache, 64, true);
    assert!(compile().is_some() && cache.admit().is_some());
    let _evicting = add(&cache, 1, true);
    assert!(compile().is_some() && cache.admit().is_none());

    drop(entries);
    cache.reclaim().unwrap();
    // The first to be admitted finds the cache half empty, and is the last to be followed by a rest.
    for _ in 0..2 {
        while cache.admit().is_none() {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
    assert!(compile().is_some() && cache.admit().is_some());
}

#[test]
fn fragmented_cache_with_nothing_to_evict_refuses_after_one_cycle() {
    let cache = small_cache();
    let (_entries, before) = (riddled(&cache, false), cache.stats().cycles);
    assert!(matches!(cache.reserve(2 * SIZE - 1, 16), Err(Error::Full { .. })));
    assert_eq!(cache.stats().cycles, before + 1);
}

#[test]
fn call_from_rust_revives_a_cold_body_instead_of_running_its_fallback() {
    let cache = small_cache();
    let spare = add(&cache, 2, false);
    let (fallback, entries) = (spare[0].cell().load(), add(&cache, 32, true));
    // SAFETY: it is a `Host` that stays current.
    unsafe { entries[0].set_fallback(fallback) };
    cache.attach(|_| inside(&entries[0], || ())).unwrap();
    assert_eq!(cache.lookup(entries[0].cell().load()).map(|it| it.body), entries[0].body());
}

#[test]
fn cold_entry_that_is_dropped_leads_to_its_body_again() {
    let cache = small_cache();
    let (spare, mut entries) = (add(&cache, 2, false), add(&cache, 32, true));
    let (oldest, mut caller) = (entries.remove(0), region(&cache));
    // SAFETY: it is a `Host` that stays current.
    unsafe { oldest.set_fallback(spare[0].cell().load()) };
    caller.calls_through(&oldest);
    let (cell, body) = (oldest.cell(), oldest.body());
    assert_eq!(cell.load(), spare[0].cell().load());
    drop(oldest);
    assert_eq!(cache.lookup(cell.load()).map(|it| it.body), body);
}

#[test]
fn body_that_a_search_found_in_use_is_evicted_once_it_is_not() {
    let cache = small_cache();
    let entries = add(&cache, 64, true);
    let pin = entries[0].pin();
    let _first = add(&cache, 1, true);
    drop(pin);
    let _more = add(&cache, 40, true);
    assert!(!entries[0].has_body() && entries[63].has_body());
}

#[test]
fn colder_body_that_lies_outside_the_room_is_spared() {
    let cache = small_cache();
    let entries = add(&cache, 64, false);
    [60, 10, 11].into_iter().for_each(|index| entries[index].set_evictable(true));
    cache.reserve(2 * SIZE - 1, 16).unwrap();
    assert_eq!((cache.stats().evicted, entries[60].has_body()), (2, true));
}

#[test]
fn colder_body_that_ends_where_an_aligned_room_begins_is_spared() {
    let cache = small_cache();
    // The rest follow it, and are aligned like it.
    let _first = cache.reserve(SIZE - 1, SIZE).unwrap();
    let entries = add(&cache, 62, false);
    [7, 8, 9].into_iter().for_each(|index| entries[index].set_evictable(true));
    cache.reserve(2 * SIZE - 1, 2 * SIZE).unwrap();
    assert_eq!((cache.stats().evicted, entries[7].has_body()), (2, true));
}

#[test]
fn caller_that_has_been_pointed_from_a_body_to_its_entry_does_not_keep_it_from_eviction() {
    let cache = small_cache();
    let (callee, caller) = (add(&cache, 1, false).remove(0), cache.entry::<Constant>());
    let (region, site) = forwarding(&cache, callee.body().unwrap());
    // SAFETY: nothing calls it.
    unsafe {
        cache.publish(&caller, region).unwrap();
        cache.patches().point(site, &callee).apply().unwrap();
    }
    let fixed = add(&cache, 62, false);
    // SAFETY: it is a `Host` that stays current.
    unsafe { callee.set_fallback(fixed[0].cell().load()) };
    callee.set_evictable(true);
    cache.reserve(SIZE - 1, 16).unwrap();
    assert!(!callee.has_body() && caller.has_body());
}
