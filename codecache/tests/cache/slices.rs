//! Cycles in slices, and on a background thread.

use crate::support::*;
use codecache::{CodeCache, Cycle, Slice};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

fn slice(cache: &CodeCache) -> Option<Cycle> {
    match cache.advance(Duration::ZERO).unwrap() {
        Slice::Finished(cycle) => Some(cycle),
        Slice::Unfinished => None,
    }
}

#[test]
fn slices_resume_on_any_thread_and_walk_each_stack_once_while_mounts_go_on() {
    for walker in testkit::WALKERS {
        slices_against_mounts(cache_with(|config| config.walker = walker));
    }
}

fn slices_against_mounts(cache: CodeCache) {
    const STACKS: usize = 600;
    // Elsewhere, or its address could linger in a register that the coroutines inherit.
    let dead = elsewhere(|| defined(&cache));
    let held = defined(&cache);
    let start = |_| {
        let greens = (0..STACKS).map(|_| {
            let held = held.clone();
            let mut green = Green::new(cache.registry(), move |park| {
                inside(&held, || {
                    loop {
                        park()
                    }
                })
            });
            assert!(!green.resume());
            green
        });
        greens.collect::<Vec<_>>()
    };
    let mut greens = cache.attach(start).unwrap();
    held.retire();
    dead.retire();

    let mut slices = 0;
    let cycle = loop {
        slices += 1;
        if let Some(cycle) = elsewhere(|| slice(&cache)) {
            break cycle;
        }
        let both_ends = [slices, STACKS - slices];
        cache.attach(|_| both_ends.map(|index| assert!(!greens[index].resume()))).unwrap();
    };
    assert!(slices > 5, "{slices} slices");
    assert_eq!((cycle.stacks_walked, cycle.freed, held.versions()), (STACKS, 1, 1));
}

#[test]
fn body_retired_between_slices_waits_for_the_next_cycle_which_reclaim_runs() {
    let cache = cache();
    let entry = cache.entry();
    for _ in 0..200 {
        define(&cache, &entry);
    }
    assert_eq!(slice(&cache), None);
    entry.retire();
    assert_eq!((freed(&cache), cache.stats().freed, cache.stats().cycles), (1, 200, 2));
}

#[test]
fn pin_that_comes_and_goes_between_slices_counts_for_that_cycle() {
    let cache = cache();
    let entry = cache.entry();
    let oldest = define(&cache, &entry);
    for _ in 0..200 {
        define(&cache, &entry);
    }
    assert_eq!(slice(&cache), None);
    drop(cache.pin(oldest).unwrap());
    let cycle = std::iter::repeat_with(|| slice(&cache)).flatten().next().unwrap();
    assert_eq!((cycle.freed, freed(&cache)), (199, 1));
}

#[test]
fn asking_what_is_retained_between_slices_finishes_the_cycle() {
    let cache = cache();
    let entry = defined(&cache);
    let greens = cache.attach(|_| Vec::from_iter((0..500).map(|_| parked_in(&cache, &entry))));
    entry.retire();
    assert_eq!((slice(&cache), cache.stats().stacks_walked), (None, 0));
    assert_eq!(cache.retained().unwrap()[0].stacks, greens.as_ref().unwrap().len());
    assert_eq!(cache.stats().cycles, 1);
}

#[test]
fn walk_that_meets_an_unfinished_slice_does_its_marking_and_loses_nothing() {
    let cache = cache();
    let (held, dead) = (defined(&cache), defined(&cache));
    let _greens = cache.attach(|_| Vec::from_iter((0..500).map(|_| parked_in(&cache, &held))));
    held.retire();
    dead.retire();
    assert_eq!(slice(&cache), None);
    cache.registry().stop_the_world(&cache.walk_options(), |_| ()).unwrap();
    assert_eq!(cache.stats().freed, 0, "the sweep is left to the cache's own callers");
    let cycle = slice(&cache).unwrap();
    assert_eq!((cycle.stacks_walked, cycle.freed, held.versions()), (500, 1, 1));
}

#[test]
fn background_thread_runs_the_cycles_that_are_due() {
    let cache = cache_with(|config| config.threshold = Some(1));
    let _background = cache.reclaim_in_background().unwrap();
    let (dropped, on_thread) = mpsc::channel();
    let mut body = region(&cache);
    body.attach(OnDrop(move || dropped.send(thread::current().name().map(String::from)).unwrap()));
    publish(&cache, &cache.entry(), body);
    assert_eq!(on_thread.recv().unwrap().as_deref(), Some("reclaimer"));
}

#[test]
fn reclaim_has_its_whole_deadline_after_a_cycle_was_left_waiting() {
    let deadline = Duration::from_secs(3);
    let cache = cache_with(|config| (config.deadline, config.interrupts) = (deadline, None));
    let (attached, is_attached) = std::sync::mpsc::channel();
    let (answer, may_answer) = std::sync::mpsc::channel();
    std::thread::scope(|scope| {
        let cache = &cache;
        scope.spawn(move || {
            cache.attach(|_| {
                attached.send(()).unwrap();
                may_answer.recv().unwrap();
                std::thread::sleep(deadline / 30);
            })
        });
        is_attached.recv().unwrap();
        assert_eq!(cache.advance(deadline / 100).unwrap(), Slice::Unfinished);
        std::thread::sleep(deadline);
        answer.send(()).unwrap();
        cache.reclaim().unwrap();
    });
}

/// Whichever slice it comes after, a new way into a ring either fails or keeps the whole ring.
#[test]
fn pin_or_call_that_arrives_during_a_sweep_keeps_all_that_it_reaches() {
    const LEN: usize = 100;
    for is_a_pin in [true, false] {
        let kept = (0..).map_while(|slices| {
            let cache = cache();
            let mut regions = Vec::from_iter((0..LEN).map(|_| region(&cache)));
            let ring = Vec::from_iter(regions.iter().map(|region| region.body()));
            (0..LEN).for_each(|n| _ = regions[n].calls(ring[(n + 1) % LEN]).unwrap());
            regions.into_iter().for_each(|region| _ = publish(&cache, &cache.entry(), region));
            let has_ended = (0..slices).any(|_| slice(&cache).is_some());
            let mut caller = region(&cache);
            let way_in = match is_a_pin {
                true => cache.pin(ring[LEN / 2]).map(Some),
                false => caller.calls(ring[LEN / 2]).map(|_| None),
            };
            cache.reclaim().unwrap();
            assert_eq!(
                (way_in.is_err(), cache.stats().freed),
                (has_ended, if has_ended { LEN as u64 } else { 0 })
            );
            way_in.ok().map(drop)
        });
        assert!(kept.count() > 10);
    }
}
