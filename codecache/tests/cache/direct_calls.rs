//! A surviving body keeps what it calls.

use crate::support::*;
use codecache::{CodeCache, Entry, Slice};
use std::time::Duration;

/// Publishes bodies that call each other as `edges` says, in one batch.
fn graph(cache: &CodeCache, bodies: usize, edges: &[(usize, usize)]) -> Vec<Entry<Host>> {
    let entries: Vec<_> = (0..bodies).map(|_| cache.entry()).collect();
    let mut regions: Vec<_> = (0..bodies).map(|_| region(cache)).collect();
    for &(caller, callee) in edges {
        let (body, address) = (regions[callee].body(), regions[callee].address());
        assert_eq!(regions[caller].calls(body).unwrap(), address);
    }
    let mut batch = cache.batch();
    for (entry, region) in entries.iter().zip(regions) {
        // SAFETY: each region holds a `Host`.
        unsafe { batch.add(entry, region) };
    }
    batch.publish().unwrap();
    entries
}

#[test]
fn retired_ring_lives_while_one_member_has_a_frame_and_then_goes_together() {
    with_each_reclaimer(|cache| {
        let ring = graph(cache, 3, &[(0, 1), (1, 2), (2, 0)]);
        inside(&ring[1], || {
            ring.iter().for_each(|entry| assert!(entry.retire().is_some()));
            assert_eq!((freed(cache), freed(cache)), (0, 0));
        });
        assert_eq!(freed(cache), 3);
    });
}

#[test]
fn dropped_entry_stays_callable_for_the_bodies_that_call_through_it() {
    let cache = cache();
    let (caller, callee) = (cache.entry(), defined(&cache));
    let (cell, start) = (callee.cell(), callee.cell().load());
    let mut body = region(&cache);
    assert_eq!(body.calls_through(&callee), cell.address());
    body.calls_through(&caller);
    publish(&cache, &caller, body);

    drop(callee);
    assert_eq!((freed(&cache), cell.load()), (0, start));
    drop(caller);
    assert_eq!((freed(&cache), cache.stats().used_bytes), (2, 0));
}

#[test]
fn abandoned_regions_leave_nothing_however_they_call_each_other() {
    let cache = cache();
    let (mut first, mut second) = (region(&cache), region(&cache));
    first.calls(second.body()).unwrap();
    second.calls(first.body()).unwrap();
    drop((first, second));
    assert_eq!((freed(&cache), cache.stats().used_bytes), (0, 0));
}

#[test]
fn survivors_are_exactly_those_reachable_from_current_and_pinned_bodies() {
    const BODIES: usize = 80;
    for seed in 0..30 {
        let mut random = fastrand::Rng::with_seed(seed);
        let edges: Vec<_> = (0..random.usize(..160))
            .map(|_| (random.usize(..BODIES), random.usize(..BODIES)))
            .collect();
        let cache = cache();
        let entries = graph(&cache, BODIES, &edges);
        let mut pins: Vec<_> =
            entries.iter().map(|e| e.pin().filter(|_| random.u8(..8) == 0)).collect();

        while entries.iter().any(|entry| entry.versions() > 0) {
            for _ in 0..60 {
                entries[random.usize(..BODIES)].retire();
                pins[random.usize(..BODIES)] = None;
            }
            match random.bool() {
                true => _ = freed(&cache),
                false => while cache.advance(Duration::ZERO).unwrap() == Slice::Unfinished {},
            }
            let mut live: Vec<_> =
                (0..BODIES).map(|i| entries[i].has_body() || pins[i].is_some()).collect();
            while let Some(&(_, callee)) = edges.iter().find(|&&(from, to)| live[from] && !live[to])
            {
                live[callee] = true;
            }
            assert_eq!(
                Vec::from_iter(entries.iter().map(|e| e.versions() == 1)),
                live,
                "seed {seed}"
            );
        }
    }
}

#[test]
fn dropped_region_that_a_caller_still_names_cannot_be_pinned() {
    let cache = cache();
    let (mut caller, callee) = (region(&cache), region(&cache));
    let body = callee.body();
    caller.calls(body).unwrap();
    drop(callee);
    assert!(matches!(cache.pin(body), Err(codecache::Error::Unpublished(id)) if id == body));
}
