//! Functions that their owners free.

use crate::support::*;
use codecache::{OwnedFn, default_cache};
use std::sync::Mutex;

fn owned(cache: &CodeCache) -> OwnedFn<usize> {
    // SAFETY: it is only ever given to `call_back`.
    unsafe { OwnedFn::new_in(cache, &calling_back()) }.unwrap()
}

#[test]
fn dropped_function_stays_until_the_thread_inside_has_left() {
    in_own_process(|| {
        let cache = cache();
        let _first = cache.allocate(1).unwrap();
        let current = Arc::new(Mutex::new(None));
        elsewhere(|| *current.lock().unwrap() = Some(owned(&cache)));
        let shared = current.clone();
        let waiter = Waiter::new(move |wait| {
            let function = **shared.lock().unwrap().as_ref().unwrap();
            call_back(function, &mut || wait());
        });
        let freed = || on_clean_stack(|| cache.reclaim()).unwrap().freed;
        elsewhere(|| drop(current.lock().unwrap().take()));
        assert_eq!((cache.stats().retired, freed()), (1, 0));
        drop(waiter);
        assert_eq!(freed(), 1);
    });
}

#[test]
fn clone_keeps_the_function_current() {
    let cache = cache();
    let current = Mutex::new(owned(&cache));
    let clone = current.lock().unwrap().clone();
    drop(current);
    assert_eq!(cache.stats().retired, 0);
    drop::<OwnedFn<_>>(clone);
    assert_eq!(cache.stats().retired, 1);
}

#[test]
fn owner_of_a_function_that_was_freed_by_address_frees_no_later_one() {
    in_own_process(|| {
        let cache = cache();
        let _first = cache.allocate(1).unwrap();
        let early = elsewhere(|| Box::new(owned(&cache)));
        elsewhere(|| cache.free(**early).unwrap());
        assert_eq!(on_clean_stack(|| cache.reclaim()).unwrap().freed, 1);
        let later = owned(&cache);
        assert_eq!(*later, **early);
        drop(early);
        assert_eq!(cache.stats().retired, 1);
    });
}

#[test]
fn threads_that_race_for_the_default_cache_share_one() {
    in_own_process(|| {
        let meeting = std::sync::Barrier::new(4);
        let install = || {
            meeting.wait();
            // SAFETY: it is only ever given to `call_back`.
            unsafe { OwnedFn::<usize>::new(&calling_back()) }.unwrap()
        };
        let functions = thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(install)).map(|it| it.join().unwrap())
        });
        let mut calls = 0;
        functions.iter().for_each(|it| call_back(**it, &mut || calls += 1));
        drop(functions);
        let stats = default_cache().unwrap().stats();
        assert_eq!((calls, stats.installed, stats.retired), (4, 4, 4));
    });
}
