//! What machine code finds in a cell, and how long an address loaded from one is good.

use crate::support::*;
use codecache::stackwalk::{Interrupts, signal::Signal};
use codecache::{CodeAddr, CodeCache, Entry, Symbol};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

/// What machine code would load.
fn word(entry: &Entry<Host>) -> usize {
    // SAFETY: the entry keeps its cell, and no other thread changes it.
    unsafe { entry.cell().address().read() }
}

/// An entry whose body says that it calls through `callee`.
fn caller_of(cache: &CodeCache, callee: &Entry<Host>) -> Entry<Host> {
    let (entry, mut body) = (cache.entry(), region(cache));
    body.calls_through(callee);
    publish(cache, &entry, body);
    entry
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "runs itself again, and CI emulates this target")]
fn declared_call_that_finds_no_body_stops_and_names_the_entry() {
    testkit::aborts("no body and no fallback: `square`, whose cell is at 0x", || {
        let cache = cache();
        let (callee, bystander, mut body) = (cache.entry(), defined(&cache), region(&cache));
        body.describe(Symbol::new("square"));
        publish(&cache, &callee, body);
        let _callers = [&bystander, &callee].map(|entry| caller_of(&cache, entry));
        callee.retire();
        assert_eq!(freed(&cache), 1);
        // SAFETY: this is what the caller's code does.
        unsafe { std::mem::transmute::<usize, extern "C" fn()>(word(&callee))() };
    });
}

#[test]
fn cell_of_a_declared_callee_never_holds_zero_but_rust_is_told_that_it_is_empty() {
    let cache = cache();
    let callee = cache.entry();
    assert_eq!(word(&callee), 0);
    let _caller = caller_of(&cache, &callee);
    for _ in 0..2 {
        assert!(word(&callee) != 0 && callee.cell().load() == CodeAddr(0));
        assert_eq!(cache.attach(|carrier| callee.hold(carrier, |_| ())).unwrap(), None);
        define(&cache, &callee);
        callee.retire();
    }
}

#[test]
fn code_that_tests_for_zero_can_ask_for_it() {
    let cache = cache();
    let callee = defined(&cache);
    // SAFETY: no machine code loads the cell.
    unsafe { callee.set_fallback(CodeAddr(0)) };
    let _caller = caller_of(&cache, &callee);
    callee.retire();
    assert_eq!(word(&callee), 0);
}

#[test]
fn declared_callee_is_neither_cooled_nor_evicted_until_it_has_a_fallback() {
    extern "C" fn fallback() {}
    let cache = cache_with(|config| config.capacity = 4096);
    let evictable = || {
        let entry = defined(&cache);
        entry.set_evictable(true);
        entry
    };
    let callee = evictable();
    let start = word(&callee);
    let _enough_to_cool_it = [(); 40].map(|()| evictable());
    assert_eq!((word(&callee), callee.has_body()), (0, true));

    let _caller = caller_of(&cache, &callee);
    let _enough_to_evict_it = [(); 200].map(|()| evictable());
    assert_eq!(word(&callee), start);

    let fallback = fallback as *const () as usize;
    // SAFETY: nothing calls it.
    unsafe { callee.set_fallback(CodeAddr(fallback)) };
    assert_eq!(word(&callee), start);
    let _enough_to_evict_it = [(); 200].map(|()| evictable());
    assert_eq!((word(&callee), callee.has_body()), (fallback, false));
}

fn call(held: &codecache::Held<'_, Host>) {
    let mut ran = false;
    // SAFETY: every body is a `Host`.
    unsafe { host::with_arguments(|| ran = true, |arguments| held.call(arguments)) };
    assert!(ran);
}

#[test]
fn held_address_outlives_cycles_and_a_park_and_can_then_be_called() {
    for cache in each_cache() {
        let entry = defined(&cache);
        let (of_cache, of_entry) = (cache.clone(), entry.clone());
        let mut green = Green::new(cache.registry(), move |park| {
            let held = of_entry.hold(carrier(), |held| {
                let body = of_entry.retire();
                assert_eq!(freed(&of_cache), 0);
                park();
                assert_eq!(of_cache.lookup(held.address()).map(|it| it.body), body);
                call(held);
            });
            assert!(held.is_some());
        });
        assert!(!cache.attach(|_| green.resume()).unwrap());
        assert_eq!(freed(&cache), 0);
        assert!(cache.attach(|_| green.resume()).unwrap());
        assert_eq!(freed(&cache), 1);
    }
}

#[test]
fn hold_ends_with_its_closure_even_by_a_panic() {
    with_each_reclaimer(|cache| {
        let entry = defined(cache);
        let hold = || entry.hold(carrier(), |_| panic!("the closure's own"));
        assert!(catch_unwind(AssertUnwindSafe(hold)).is_err());
        entry.retire();
        assert_eq!(freed(cache), 1);
    });
}

#[test]
fn held_address_outlives_an_interrupt() {
    for walker in testkit::WALKERS {
        let mut interrupts = Interrupts::new(Signal::for_interrupts().unwrap());
        interrupts.patience = Duration::ZERO;
        let cache = cache_with(|c| (c.walker, c.interrupts) = (walker, Some(interrupts)));
        let (entry, [loaded, go]) = (defined(&cache), [(); 2].map(|()| AtomicBool::new(false)));
        let spin_and_call = |held: &codecache::Held<'_, Host>| {
            loaded.store(true, SeqCst);
            while !go.load(SeqCst) {
                std::hint::spin_loop();
            }
            call(held);
        };
        let count = thread::scope(|scope| {
            scope.spawn(|| cache.attach(|carrier| entry.hold(carrier, spin_and_call).unwrap()));
            while !loaded.load(SeqCst) {
                thread::yield_now();
            }
            entry.retire();
            let count = freed(&cache);
            go.store(true, SeqCst);
            count
        });
        assert_eq!((count, freed(&cache)), (0, 1));
    }
}

#[test]
#[should_panic(expected = "only on the stack that holds it, and not while blocked")]
fn held_address_cannot_be_called_while_blocked() {
    let cache = cache();
    let entry = defined(&cache);
    cache.attach(|carrier| entry.hold(carrier, |held| stackwalk::blocking(|| call(held)))).unwrap();
}

#[test]
fn held_address_cannot_be_called_from_another_stack() {
    let cache = cache();
    let entry = defined(&cache);
    let from_above = |held: &codecache::Held<'_, Host>| {
        // SAFETY: the coroutine ends before the hold does.
        let held: &'static codecache::Held<'static, Host> = unsafe { std::mem::transmute(held) };
        let refused =
            move |_: &dyn Fn()| assert!(catch_unwind(AssertUnwindSafe(|| call(held))).is_err());
        Green::new(cache.registry(), refused).resume()
    };
    assert_eq!(cache.attach(|carrier| entry.hold(carrier, from_above)).unwrap(), Some(true));
}
