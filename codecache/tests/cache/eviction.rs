//! Which bodies are cooled and evicted, and how many. Each cache here has room for 64.

use crate::support::*;
use codecache::{CodeCache, Entry, Error};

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
fn eviction_takes_an_eighth_of_the_free_and_evictable_room_oldest_first() {
    let cache = small_cache();
    let entries = riddled(&cache, true);
    cache.reserve(2 * SIZE - 1, 16).unwrap();
    assert_eq!((entries.iter().position(Entry::has_body), cache.stats().evicted), (Some(8), 8));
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
