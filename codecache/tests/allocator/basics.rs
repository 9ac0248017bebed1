//! Allocating and freeing.

use crate::support::*;

fn allocate(cache: &CodeCache) -> Result<usize, Error> {
    let mut region = cache.allocate(200)?;
    region.write(0, &calling_back())?;
    // SAFETY: it is only ever given to `call_back`.
    unsafe { region.finish() }
}

#[test]
fn memory_is_reused_with_no_call_but_allocate_and_free() {
    in_own_process(|| {
        for capacity in [16 << 10, Config::default().capacity] {
            let cache = cache_with(|it| (it.capacity, it.threshold) = (capacity, Some(64 << 10)));
            let mut calls = 0;
            for _ in 0..3000 {
                let function = allocate(&cache).unwrap();
                call_back(function, &mut || calls += 1);
                cache.free(function).unwrap();
            }
            assert_eq!(calls, 3000);
            assert!(cache.stats().used_bytes < 256 << 10, "{:?}", cache.stats());
        }
    });
}

#[test]
fn second_or_foreign_free_is_an_error() {
    let (cache, other) = (cache(), cache());
    let (function, unfinished) = (allocate(&cache).unwrap(), cache.allocate(8).unwrap());
    let (entry, region) = (cache.entry::<()>(), cache.allocate(8).unwrap());
    let of_an_entry = region.address().0;
    // SAFETY: it is never called.
    unsafe { cache.publish(&entry, region) }.unwrap();

    let is_refused = |address| matches!(cache.free(address), Err(Error::NotAllocated { .. }));
    for address in [0, function + 1, unfinished.address().0, of_an_entry, allocate(&other).unwrap()]
    {
        assert!(is_refused(address), "{address:#x}");
    }
    assert_eq!((is_refused(function), is_refused(function)), (false, true));
}

#[test]
fn function_is_freed_by_any_form_of_its_address() {
    let cache = cache();
    let function = || allocate(&cache).unwrap();
    fn finished<F: Copy>(cache: &CodeCache) -> F {
        // SAFETY: it is never called.
        unsafe { cache.allocate(8).unwrap().finish() }.unwrap()
    }
    cache.free(finished::<extern "C" fn(u8)>(&cache)).unwrap();
    cache.free(finished::<unsafe extern "C" fn(i64) -> i64>(&cache)).unwrap();
    cache.free(finished::<unsafe extern "C-unwind" fn(*mut u8, usize)>(&cache)).unwrap();
    cache.free(function()).unwrap();
    cache.free(function() as *const u8).unwrap();
    cache.free(function() as *mut u32).unwrap();
    cache.free(codecache::CodeAddr(function())).unwrap();
    assert_eq!(cache.stats().retired, 7);
}

#[test]
fn refusal_speaks_only_of_what_is_in_the_way() {
    let cache = cache_with(|it| it.capacity = 4096);
    let refusal = |len| cache.allocate(len).unwrap_err().to_string();
    assert_eq!(
        refusal(4096),
        "the code cache is too small: 4096 bytes would not fit even if all its 4096 were free"
    );
    let _unfinished = cache.allocate(3000).unwrap();
    assert!(refusal(2000).ends_with("3008 have not been retired, and 0 are retired but in use"));
}

#[test]
fn function_may_free_itself_and_run_a_cycle() {
    in_own_process(|| {
        let cache = cache();
        let function = Function::calling_back(&cache);
        elsewhere(|| {
            function.inside(|| {
                function.free(&cache);
                assert_eq!(cache.reclaim().unwrap().freed, 0);
            })
        });
        assert!(!function.survives(&cache));
    });
}

#[test]
fn thread_that_runs_the_cycle_does_not_keep_what_it_looks_for() {
    in_own_process(|| {
        let cache = cache();
        for _ in 0..10 {
            let function = Function::calling_back(&cache);
            function.free(&cache);
            cache.reclaim().unwrap();
            assert!(function.is_reclaimed());
        }
    });
}

#[test]
fn cache_that_is_no_allocator_looks_for_no_thread() {
    in_own_process(|| {
        let (cache, flag) = (cache(), AtomicU8::new(0));
        let stack = [0_u8; 64];
        // SAFETY: it outlives the cycle.
        unsafe { cache.add_fiber_stack(stack.as_ptr(), stack.len()) }.unwrap();
        thread::scope(|scope| {
            scope.spawn(|| while flag.load(SeqCst) == 0 {});
            drop(cache.allocate(8));
            let walked = cache.reclaim().map(|it| it.stacks_walked);
            flag.store(1, SeqCst);
            assert_eq!(walked.unwrap(), 0);
        });
        assert_eq!(stackwalk::signal::Signal::deferred().counters(), Default::default());
    });
}
