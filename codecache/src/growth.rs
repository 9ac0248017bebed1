//! No operation costs more for each body when there are ten times as many. Work is counted in looks at the ledger.

#![cfg(all(test, not(loom)))]

use crate::ledger::LOOKS;
use crate::{BodyId, CodeCache, Config, Entry, Error, Slice, Target, Walker};
use std::time::Duration;

const BODY: usize = crate::space::GRANULE;

fn cache_of(bodies: usize) -> CodeCache {
    let config = Config {
        capacity: bodies * BODY,
        walker: Walker::Precise,
        threshold: None,
        ..Config::default()
    };
    CodeCache::new(config).unwrap()
}

fn define(cache: &CodeCache, entry: &Entry, callee: Option<BodyId>) -> BodyId {
    let mut region = cache.reserve(1, 1).unwrap();
    callee.inspect(|&callee| _ = region.calls(callee).unwrap());
    // SAFETY: it is never called.
    unsafe { cache.publish(entry, region) }.unwrap()
}

fn evictable(cache: &CodeCache, callee: Option<BodyId>) -> Entry {
    let entry = cache.entry();
    entry.set_evictable(true);
    define(cache, &entry, callee);
    entry
}

/// Each calls the one before.
fn chain(cache: &CodeCache, len: usize) -> Vec<Entry> {
    let mut entries = Vec::new();
    (0..len).for_each(|_| entries.push(evictable(cache, entries.last().and_then(Entry::body))));
    entries
}

fn looks(work: impl FnOnce()) -> usize {
    let before = LOOKS.get();
    work();
    LOOKS.get() - before
}

/// `job` gives the work that it took for so many bodies.
#[track_caller]
fn assert_linear(job: impl Fn(usize) -> usize) {
    let (few, many) = (job(100), job(1000));
    assert!(0 < few && many < 13 * few, "{few} looks for 100 bodies, and {many} for 1,000");
}

#[test]
fn invalidating_a_function_again_and_again() {
    assert_linear(|rounds| {
        let cache = cache_of(rounds);
        let entry = cache.entry();
        let round = |_| {
            define(&cache, &entry, None);
            assert_eq!(entry.invalidate().unwrap(), 1);
        };
        looks(|| (0..rounds).for_each(round))
    });
}

#[test]
fn awaiting_each_invalidation_of_a_chain_from_its_first_caller_on() {
    assert_linear(|len| {
        let cache = cache_of(2 * len);
        let entries = chain(&cache, len);
        let round = |entry: &Entry| {
            entry.invalidate().unwrap();
            assert_eq!(cache.await_invalidations().unwrap(), []);
        };
        looks(|| entries.iter().rev().for_each(round))
    });
}

#[test]
fn refusing_to_evict_a_chain_that_a_pin_keeps() {
    assert_linear(|len| {
        let cache = cache_of(len);
        let entries = chain(&cache, len);
        let _pin = entries[len - 1].pin();
        looks(|| assert!(matches!(cache.reserve(1, 1), Err(Error::Full { .. }))))
    });
}

#[test]
fn evicting_again_and_again_beside_cold_bodies_that_are_in_use() {
    for is_a_chain in [false, true] {
        assert_linear(|len| {
            let cache = cache_of(len + 4);
            let kept = match is_a_chain {
                true => chain(&cache, len),
                false => Vec::from_iter((0..len).map(|_| evictable(&cache, None))),
            };
            let _pins =
                Vec::from_iter(kept[if is_a_chain { len - 1 } else { 0 }..].iter().map(Entry::pin));
            looks(|| drop(Vec::from_iter((0..len).map(|_| evictable(&cache, None)))))
        });
    }
}

#[test]
fn sweeping_a_chain_in_slices_each_of_which_is_short() {
    for is_kept in [false, true] {
        assert_linear(|len| {
            let cache = cache_of(2 * len);
            let entries = chain(&cache, len);
            let _pin = entries[len - 1].pin().filter(|_| is_kept);
            drop(entries);
            let (mut slice, mut work) = (Slice::Unfinished, Vec::new());
            while slice == Slice::Unfinished {
                work.push(looks(|| slice = cache.advance(Duration::ZERO).unwrap()));
            }
            assert_eq!(cache.stats().freed as usize, if is_kept { 0 } else { len });
            assert!(work.iter().all(|&looks| looks < 500), "{work:?}");
            work.iter().sum()
        });
    }
}

#[test]
fn freeing_each_version_of_a_function_that_calls_a_retired_chain() {
    assert_linear(|len| {
        let cache = cache_of(2 * len);
        let (entries, caller) = (chain(&cache, len), cache.entry());
        let head = entries[len - 1].body();
        define(&cache, &caller, head);
        drop(entries);
        let round = |_| {
            define(&cache, &caller, head);
            assert_eq!(cache.reclaim().unwrap().freed, 1);
        };
        looks(|| (0..len).for_each(round))
    });
}

#[test]
fn redefining_an_entry_that_many_bodies_call_through() {
    assert_linear(|count| {
        let cache = cache_of(3 * count);
        let callee = cache.entry();
        let caller = |_| {
            let (entry, mut region) = (cache.entry::<()>(), cache.reserve(1, 1).unwrap());
            region.calls_through(&callee);
            // SAFETY: it is never called.
            unsafe { cache.publish(&entry, region) }.map(|_| entry).unwrap()
        };
        let _callers = Vec::from_iter((0..count).map(caller));
        looks(|| (0..count).for_each(|_| _ = define(&cache, &callee, None)))
    });
}

#[test]
fn relinking_each_site_of_a_body_that_has_many() {
    const CALL: &[u8] = if cfg!(target_arch = "x86_64") { &[0xe8] } else { &[0, 0, 0, 0x94] };
    assert_linear(|count| {
        let cache = cache_of(4 * count);
        let (callees, mut region) = (
            Vec::from_iter((0..count).map(|_| cache.entry())),
            cache.reserve(24 * count, 8).unwrap(),
        );
        for (callee, at) in callees.iter().zip((0..).step_by(24)) {
            region.write(at, CALL).unwrap();
            region.call_site(at, at + 8, Target::from(callee)).unwrap();
        }
        let caller = cache.entry::<()>();
        // SAFETY: it is never called.
        unsafe { cache.publish(&caller, region) }.unwrap();
        looks(|| callees.iter().for_each(|callee| _ = define(&cache, callee, None)))
    });
}

#[test]
fn listing_young_heap_words_does_not_look_at_old_code() {
    let cache = cache_of(1000);
    let with_word = |value: u64| {
        let (entry, mut region) = (cache.entry::<()>(), cache.reserve(8, 8).unwrap());
        region.write(0, &value.to_ne_bytes()).unwrap();
        region.heap_word(0).unwrap();
        // SAFETY: it is never called.
        unsafe { cache.publish(&entry, region) }.map(|_| entry).unwrap()
    };
    let _entries = Vec::from_iter((0..1000).map(with_word));
    assert!(looks(|| assert_eq!(cache.heap_words_in(&[7..8, 500..501]).unwrap().len(), 2)) < 10);
}
