//! What is left when a hold, a region, a cycle or a cache comes to its end.

use crate::support::*;
use codecache::{Body, Entry, Error, Observer};
use stackwalk::Frame;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

#[test]
fn hold_leaves_the_anchors_as_it_found_them() {
    for cache in each_cache() {
        let entry = defined(&cache);
        // SAFETY: they are the anchors of the running stack.
        let frames = || unsafe { carrier().anchors().frames(cache.code_range()) };
        let hold = || {
            let during = entry.hold(carrier(), |_| frames()).unwrap();
            assert_eq!(during, [Frame::Word(entry.cell().load()), Frame::Marker(7)]);
            assert_eq!(frames(), [Frame::Marker(7)]);
        };
        cache.attach(|_| testkit::marked(7, hold)).unwrap();
    }
}

#[test]
fn truncated_region_gives_back_its_tail_full_of_traps() {
    let cache = cache_with(|config| config.capacity = 1 << 10);
    let mut region = cache.reserve(255, 16).unwrap();
    region.write(0, &[7; 255]).unwrap();
    for len in [250, 40, 40] {
        region.truncate(len);
    }
    let start = std::ptr::with_exposed_provenance::<[u8; 256]>(region.address().0);
    // SAFETY: executable memory is readable, and nothing writes it meanwhile.
    let bytes = unsafe { start.read() };
    assert_eq!((&bytes[..40], &bytes[64..]), (&[7; 40][..], &code::TRAP.repeat(48)[..]));
    drop(cache.reserve(1023 - 64, 16).unwrap());
    drop(region);
    cache.reserve(1023, 16).unwrap();
}

#[test]
fn cycle_that_was_asked_for_gives_a_carrier_the_whole_deadline() {
    const DEADLINE: Duration = Duration::from_millis(25);
    for reclaimer in RECLAIMERS {
        let cache = cache_with(|config| {
            (config.reclaimer, config.deadline, config.interrupts) = (reclaimer, DEADLINE, None)
        });
        let outcome = cache.attach(|_| thread::scope(|it| it.spawn(|| cache.reclaim()).join()));
        let error = outcome.unwrap().unwrap().unwrap_err();
        assert!(matches!(
            error,
            Error::Registry(stackwalk::Error::Unreachable { deadline: DEADLINE, .. })
        ));
    }
}

#[test]
fn stacks_that_cycles_walk_add_up() {
    with_each_reclaimer(|cache| {
        let walked = [(); 2].map(|()| cache.reclaim().unwrap().stacks_walked);
        assert_eq!((walked, cache.stats().stacks_walked), ([1, 1], 2));
    });
}

#[test]
fn panic_of_an_observer_at_closing_reaches_whoever_drops_the_cache() {
    struct Panicking;
    impl Observer for Panicking {
        fn closing(&self, _: &[Body<'_>]) {
            panic!("the observer's own");
        }
    }
    let cache = cache_with(|config| config.observers.push(Arc::new(Panicking)));
    assert!(catch_unwind(AssertUnwindSafe(|| drop(cache))).is_err());
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "runs itself again, and CI emulates this target")]
fn call_that_finds_no_body_names_its_entry_though_a_newer_cache_exists() {
    testkit::aborts("the entry whose cell is at", || {
        let (older, _newer) = (cache(), cache());
        let (entry, mut caller): (Entry, _) = (older.entry(), region(&older));
        // SAFETY: the cell of a declared callee always leads to a function.
        unsafe { caller.calls_through(&entry).cast::<extern "C" fn()>().read()() };
    });
}
