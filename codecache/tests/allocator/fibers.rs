//! Fibers whose switches nobody reports.

use crate::support::*;

fn parked_in(cache: &CodeCache, function: &Function) -> Fiber {
    let function = function.clone();
    let mut fiber = Fiber::new(Some(cache), move |park| function.inside(park));
    assert!(!elsewhere(|| fiber.resume()));
    fiber
}

#[test]
fn each_parked_fiber_keeps_its_function_until_it_is_removed() {
    in_own_process(|| {
        let cache = cache();
        let functions = Vec::from_iter((0..1100).map(|_| Function::calling_back(&cache)));
        let mut fibers = Vec::from_iter(functions.iter().map(|it| parked_in(&cache, it)));
        functions.iter().for_each(|it| it.free(&cache));
        assert_eq!(on_clean_stack(|| cache.reclaim()).unwrap().freed, 0);
        elsewhere(|| fibers.truncate(100));
        assert_eq!(on_clean_stack(|| cache.reclaim()).unwrap().freed, 1000);
        assert!(!functions[..100].iter().any(Function::is_reclaimed));
    });
}

#[test]
fn thread_on_a_fiber_keeps_what_its_own_stack_will_return_to() {
    in_own_process(|| {
        let cache = cache();
        let [outer, idle] = [(); 2].map(|()| Function::calling_back(&cache));
        let (shared, called) = (cache.clone(), outer.clone());
        let _waiter = Waiter::new(move |wait| {
            called.inside(|| assert!(Fiber::new(Some(&shared), |_| wait()).resume()));
        });
        [&outer, &idle].iter().for_each(|it| it.free(&cache));
        assert_eq!((outer.survives(&cache), idle.is_reclaimed()), (true, true));
    });
}

#[test]
fn running_fiber_keeps_the_function_that_it_is_in() {
    in_own_process(|| {
        let (cache, flag) = (cache(), Arc::new(AtomicU8::new(0)));
        let (function, shared) = (Function::spinning(&cache), flag.clone());
        let called = function.clone();
        let mut fiber = Fiber::new(Some(&cache), move |_| called.spin(&shared));
        let runner = thread::spawn(move || fiber.resume());
        wait_until(|| flag.load(SeqCst) == 1);
        function.free(&cache);
        assert!(function.survives(&cache));
        flag.store(2, SeqCst);
        assert!(runner.join().unwrap());
        assert!(!function.survives(&cache));
    });
}

#[test]
fn fiber_may_run_the_cycle() {
    in_own_process(|| {
        let cache = cache();
        let [outer, inner, idle] = [(); 3].map(|()| Function::calling_back(&cache));
        let (shared, all) = (cache.clone(), [outer.clone(), inner.clone(), idle.clone()]);
        let mut fiber = Fiber::new(Some(&cache), move |_| {
            all[1].inside(|| {
                all.iter().for_each(|it| it.free(&shared));
                shared.reclaim().unwrap();
            })
        });
        outer.inside(|| assert!(fiber.resume()));
        assert_eq!([outer, inner, idle].map(|it| it.is_reclaimed()), [false, false, true]);
    });
}

/// A thread that waits on a fiber which was never added, inside `function` if there is one.
fn on_unknown_fiber(function: Option<Function>) -> Waiter {
    Waiter::new(move |wait| {
        assert!(
            Fiber::new(None, move |_| function.map_or_else(wait, |it| it.inside(wait))).resume()
        );
    })
}

fn entry_calling_back(cache: &CodeCache) -> codecache::Entry<testkit::host::Host> {
    let entry = cache.entry();
    elsewhere(|| {
        let mut region = cache.allocate(calling_back().len()).unwrap();
        region.write(0, &calling_back()).unwrap();
        // SAFETY: it is a `Host`.
        unsafe { cache.publish(&entry, region) }.unwrap();
    });
    entry
}

#[test]
fn call_through_an_entry_may_run_on_an_unknown_stack() {
    in_own_process(|| {
        let cache = cache();
        let (idle, entry) = (Function::calling_back(&cache), entry_calling_back(&cache));
        let _waiter = Waiter::new(move |wait| {
            let call =
                move |_: &dyn Fn()| testkit::host::bare(wait, |it| entry.invoke(it)).unwrap();
            assert!(Fiber::new(None, call).resume());
        });
        idle.free(&cache);
        on_clean_stack(|| cache.reclaim()).unwrap();
    });
}

/// Runs `earlier` on a fiber that was never added. That then waits, with a return address into `function` that is
/// stale, as one in an unused part of a frame would be.
fn with_a_stale_word(function: &Function, earlier: impl FnOnce() + Send + 'static) -> Waiter {
    let word = elsewhere(|| function.address() + testkit::host::code::UP_TO_THE_CALL.len());
    Waiter::new(move |wait| {
        let life = move |_: &dyn Fn()| {
            let stale = [word; 2];
            std::hint::black_box(&stale);
            earlier();
            wait();
            std::hint::black_box(&stale);
        };
        assert!(Fiber::new(None, life).resume());
    })
}

#[test]
fn word_that_a_call_through_an_entry_may_have_left_on_an_unknown_stack_stops_nothing() {
    in_own_process(|| {
        let cache = cache();
        let entry = entry_calling_back(&cache);
        // It stands for a function that has taken over the memory of the entry's body.
        let [heir, idle] = [(); 2].map(|()| Function::calling_back(&cache));
        let call = move || testkit::host::bare(|| (), |it| entry.invoke(it)).unwrap();
        let _waiter = with_a_stale_word(&heir, call);
        idle.free(&cache);
        assert!(!idle.survives(&cache));
    });
}

#[test]
fn word_that_an_attach_may_have_left_on_an_unknown_stack_stops_nothing() {
    in_own_process(|| {
        let cache = cache();
        let [called, idle] = [(); 2].map(|()| Function::calling_back(&cache));
        let (shared, function) = (cache.clone(), called.clone());
        let call = move || shared.attach(|_| function.inside(|| ())).unwrap();
        let _waiter = with_a_stale_word(&called, call);
        idle.free(&cache);
        assert!(!idle.survives(&cache));
    });
}

#[test]
fn code_on_an_unknown_stack_stops_all_freeing_and_says_why() {
    in_own_process(|| {
        let cache = cache();
        let [called, idle] = [(); 2].map(|()| Function::calling_back(&cache));
        let waiter = on_unknown_fiber(Some(called));
        idle.free(&cache);
        let message = cache.reclaim().unwrap_err().to_string();
        assert!(
            message.contains("thread `waiter`") && message.contains("never added"),
            "{message}"
        );
        drop(waiter);
        assert!(matches!(
            cache.reclaim(),
            Err(Error::Registry(stackwalk::Error::UnknownStack { .. }))
        ));
        assert!(!idle.is_reclaimed());
    });
}

#[test]
fn unknown_stack_without_our_code_stops_nothing() {
    in_own_process(|| {
        let (cache, _waiter) = (cache(), on_unknown_fiber(None));
        let function = Function::calling_back(&cache);
        function.free(&cache);
        assert!(!function.survives(&cache));
    });
}

#[test]
fn empty_overlapping_and_unknown_stacks_are_refused() {
    let (cache, memory) = (cache(), [0_u8; 300]);
    let add = |start: usize, len| {
        // SAFETY: no cycle runs.
        unsafe { cache.add_fiber_stack(memory.as_ptr().add(start), len) }.is_ok()
    };
    assert!(add(100, 100));
    assert_eq!(
        [(100, 100), (99, 2), (199, 2), (0, 300), (0, 0)].map(|(at, len)| add(at, len)),
        [false; 5]
    );
    assert!(add(0, 100) && add(200, 100));
    let remove = |start: usize| cache.remove_fiber_stack(&raw const memory[start]).is_ok();
    assert_eq!([101, 100, 100].map(remove), [false, true, false]);
}

#[test]
fn cycle_may_be_taken_in_slices_by_several_threads() {
    in_own_process(|| {
        let cache = cache();
        let [kept, idle] = [(); 2].map(|()| Function::calling_back(&cache));
        let _fiber = parked_in(&cache, &kept);
        [&kept, &idle].iter().for_each(|it| it.free(&cache));
        let slice = || on_clean_stack(|| cache.advance(Duration::ZERO)).unwrap();
        assert_eq!(slice(), codecache::Slice::Unfinished);
        while slice() == codecache::Slice::Unfinished {}
        assert_eq!((kept.is_reclaimed(), idle.is_reclaimed()), (false, true));
    });
}
