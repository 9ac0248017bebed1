//! Calls from threads and fibers that tell the cache nothing.

use crate::support::*;
use codecache::stackwalk::StackState;
use codecache::{CodeCache, Entry, Holder};
use corosensei::{Coroutine, Yielder};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc;
use std::thread;

type Fiber = Coroutine<(), (), ()>;

/// Runs `work` inside a call of `entry` that asks nothing.
fn invoking(entry: &Entry<Host>, work: impl FnOnce()) {
    host::bare(work, |arguments| entry.invoke(arguments).unwrap());
}

fn parked_unannounced(entry: &Entry<Host>) -> Fiber {
    let entry = entry.clone();
    let mut fiber = Fiber::new(move |it: &Yielder<(), ()>, ()| invoking(&entry, || it.suspend(())));
    assert!(fiber.resume(()).as_yield().is_some());
    fiber
}

fn finish_elsewhere(fiber: Fiber) {
    struct Sent(Fiber);
    // SAFETY: nothing on its stack belongs to a thread.
    unsafe impl Send for Sent {}
    let mut sent = Sent(fiber);
    elsewhere(|| assert!({ &mut sent }.0.resume(()).as_return().is_some()));
}

/// Runs `meanwhile` while another thread waits inside a call of `entry`.
fn beside_a_waiter(entry: &Entry<Host>, meanwhile: impl FnOnce()) {
    let ((is_in, has_entered), (go, may_go)) = (mpsc::channel(), mpsc::channel::<()>());
    thread::scope(|scope| {
        scope.spawn(move || invoking(entry, || _ = (is_in.send(()), may_go.recv())));
        has_entered.recv().unwrap();
        meanwhile();
        drop(go);
    });
}

fn holders(cache: &CodeCache) -> Vec<Vec<Holder>> {
    cache.retained().unwrap().into_iter().map(|body| body.holders).collect()
}

#[test]
fn fiber_may_park_and_migrate_and_keeps_only_the_body_that_it_entered() {
    for cache in each_cache() {
        let entry = defined(&cache);
        let fiber = parked_unannounced(&entry);
        (0..20).for_each(|_| _ = define(&cache, &entry));
        assert_eq!(freed(&cache), 19);
        let [kept] = &holders(&cache)[..] else { panic!("one body is kept") };
        assert!(
            matches!(kept[..], [Holder::Stack { stack, .. }] if stack.state == StackState::Calling)
        );
        finish_elsewhere(fiber);
        assert_eq!(freed(&cache), 1);
    }
}

#[test]
fn each_of_many_parked_fibers_keeps_its_own_version() {
    let cache = cache();
    let entry = cache.entry();
    let fibers =
        Vec::from_iter((0..200).map(|_| (define(&cache, &entry), parked_unannounced(&entry)).1));
    entry.retire();
    assert_eq!(freed(&cache), 0);
    for mut fiber in fibers {
        fiber.resume(());
        assert_eq!(freed(&cache), 1);
    }
}

#[test]
fn unseen_call_keeps_what_it_could_have_reached_through_a_cell_or_a_pin() {
    for cache in each_cache() {
        let [entry, linked, pinned, private] = [(); 4].map(|()| defined(&cache));
        let (_cell, pin) = (linked.cell(), pinned.pin());
        define(&cache, &linked);
        pinned.retire();
        assert_eq!([freed(&cache), freed(&cache)], [1, 0]);

        let fiber = parked_unannounced(&entry);
        drop((linked.retire(), private.retire(), pin));
        assert_eq!([freed(&cache), freed(&cache)], [1, 0]);
        let kept = holders(&cache);
        assert!(kept.len() == 2 && kept.iter().all(|it| matches!(it[..], [Holder::Call { .. }])));
        finish_elsewhere(fiber);
        assert_eq!(freed(&cache), 2);
    }
}

#[test]
fn unseen_call_keeps_what_it_could_have_reached_through_a_site_that_follows_an_entry() {
    for cache in each_cache() {
        let (entry, linked) = (defined(&cache), defined(&cache));
        let _caller = forwarding(&cache, &linked);
        let fiber = parked_unannounced(&entry);
        define(&cache, &linked);
        assert_eq!([freed(&cache), freed(&cache)], [0, 0]);
        finish_elsewhere(fiber);
        assert_eq!(freed(&cache), 1);
    }
}

#[test]
fn unseen_call_keeps_a_body_that_was_in_the_heap_only_between_two_cycles() {
    let cache = cache_with(|config| config.code_roots = Some(std::sync::Arc::new(|_| ())));
    let (entry, private, stored) = (defined(&cache), defined(&cache), cache.entry());
    let (fiber, region) = (parked_unannounced(&entry), region(&cache));
    let address = region.address();
    publish(&cache, &stored, region);
    cache.note_stored(address);
    drop((private, stored));
    assert_eq!([freed(&cache), freed(&cache)], [1, 0]);
    finish_elsewhere(fiber);
    assert_eq!(freed(&cache), 1);
}

#[test]
fn unseen_call_keeps_a_stored_body_that_only_a_caller_was_keeping() {
    for is_ring in [false, true] {
        let cache = cache_with(|config| config.code_roots = Some(std::sync::Arc::new(|_| ())));
        let (entry, maker, closure) = (defined(&cache), cache.entry(), cache.entry());
        let (mut of_maker, mut of_closure) = (region(&cache), region(&cache));
        let address = of_maker.calls(of_closure.body()).unwrap();
        if is_ring {
            of_closure.calls(of_maker.body()).unwrap();
        }
        publish(&cache, &closure, of_closure);
        publish(&cache, &maker, of_maker);
        closure.retire();
        assert_eq!(freed(&cache), 0);

        // The maker stores the address, the call follows it, and the heap has lost it by the next cycle.
        cache.note_stored(address);
        let fiber = parked_unannounced(&entry);
        maker.retire();
        assert_eq!([freed(&cache), freed(&cache)], [usize::from(!is_ring), 0]);
        assert_eq!(closure.versions(), 1);
        finish_elsewhere(fiber);
        freed(&cache);
        assert_eq!([maker.versions(), closure.versions()], [0, 0]);
    }
}

#[test]
fn unseen_calls_that_overlap_without_end_keep_little() {
    let cache = cache();
    let (entry, linked) = (defined(&cache), defined(&cache));
    let (_cell, mut fiber) = (linked.cell(), parked_unannounced(&entry));
    for _ in 0..30 {
        define(&cache, &linked);
        std::mem::replace(&mut fiber, parked_unannounced(&entry)).resume(());
        freed(&cache);
        assert!(linked.versions() <= 3, "{}", linked.versions());
    }
    fiber.resume(());
}

#[test]
fn call_inside_attach_keeps_only_what_it_is_in_though_it_waits_unannounced() {
    for cache in each_cache() {
        let (entry, linked) = elsewhere(|| (defined(&cache), defined(&cache)));
        let _cell = linked.cell();
        let replace_and_free = || {
            (0..100).for_each(|_| _ = define(&cache, &linked));
            entry.retire();
            // Stale words may keep a few. Outside `attach`, the call would keep them all.
            assert!(freed(&cache) > 50 && entry.versions() == 1);
        };
        let wait = || thread::scope(|scope| scope.spawn(replace_and_free).join().unwrap());
        elsewhere(|| cache.attach(|_| invoking(&entry, wait)).unwrap());
        freed(&cache);
        assert_eq!([entry.versions(), linked.versions()], [0, 1]);
    }
}

#[test]
fn thread_that_waits_in_a_call_fails_no_cycle_and_keeps_what_it_could_have_reached() {
    for cache in each_cache().chain([cache_with(|config| config.interrupts = None)]) {
        let [entry, linked, private] = [(); 3].map(|()| defined(&cache));
        let _cell = linked.cell();
        beside_a_waiter(&entry, || {
            let _ = (linked.retire(), private.retire());
            assert_eq!([freed(&cache), freed(&cache)], [1, 0]);
        });
        assert_eq!(freed(&cache), 1);
    }
}

#[test]
fn calls_nest_and_a_panic_in_an_argument_ends_one() {
    let cache = cache();
    let (outer, inner) = (defined(&cache), defined(&cache));
    let innermost = || {
        let _ = (outer.retire(), inner.retire());
        assert_eq!(freed(&cache), 0);
    };
    invoking(&outer, || invoking(&inner, innermost));
    assert_eq!(freed(&cache), 2);

    let entry = cache.entry::<extern "C" fn(&u8)>();
    // SAFETY: it is never entered.
    unsafe { cache.publish(&entry, region(&cache)) }.unwrap();
    let fail = || -> &u8 { panic!("the argument's own") };
    assert!(panic_message(|| _ = codecache::invoke!(entry, fail())).contains("argument"));
    entry.retire();
    assert_eq!(freed(&cache), 1);
}

#[test]
fn callers_never_meet_freed_code_while_it_is_replaced_in_a_small_cache() {
    let cache = cache_with(|config| config.capacity = 1 << 10);
    let (entry, is_over) = (cache.entry(), AtomicBool::new(false));
    define_constant(&cache, &entry, 0);
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                let mut last = 0;
                while !is_over.load(SeqCst) {
                    let version = entry.invoke(()).unwrap();
                    assert!(std::mem::replace(&mut last, version) <= version);
                }
            });
        }
        (1..=3000).for_each(|version| _ = define_constant(&cache, &entry, version));
        is_over.store(true, SeqCst);
    });
    assert!(cache.stats().freed > 2900);
}

#[test]
fn by_default_a_carrier_that_waits_is_interrupted_and_keeps_the_addresses_that_it_loaded() {
    let cache = cache();
    let entries = elsewhere(|| Vec::from_iter((0..1000).map(|_| defined(&cache))));
    let retire_all = || {
        entries.iter().for_each(|entry| _ = entry.retire());
        freed(&cache)
    };
    let load_and_wait = |carrier: codecache::Carrier| {
        let mut on_the_heap = Vec::new();
        deep(|| on_the_heap.extend(entries.iter().map(|entry| entry.cell().load())));
        thread::scope(|it| it.spawn(retire_all).join().unwrap());
        assert!(entries.iter().all(|entry| entry.versions() == 1));
        drop(on_the_heap);
        carrier.blocking(|| ());
        let freed = thread::scope(|it| it.spawn(retire_all).join().unwrap());
        // Copying a list may leave 256 of its words in the vector registers.
        assert!(freed > 600, "only {freed} were freed");
    };
    cache.attach(load_and_wait).unwrap();
}
