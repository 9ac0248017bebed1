//! Linux threads whose own stacks are not one plain mapping.

use crate::support::*;
use std::hint::black_box;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// The largest that a system has.
const PAGE: usize = 64 << 10;

/// Runs `work` with a guard page among its callers' frames, as that of a fiber's stack in a local variable.
#[inline(never)]
fn under_a_guard(work: impl FnOnce()) {
    let mut local = [0_u8; 2 * PAGE];
    let page = black_box(&mut local).as_mut_ptr().map_addr(|it| it.next_multiple_of(PAGE)).cast();
    // SAFETY: nothing else uses the page, and it is given back as it was.
    let protect = |access| assert_eq!(unsafe { libc::mprotect(page, PAGE, access) }, 0);
    protect(libc::PROT_NONE);
    let outcome = catch_unwind(AssertUnwindSafe(work));
    protect(libc::PROT_READ | libc::PROT_WRITE);
    outcome.unwrap();
}

#[test]
fn frame_that_is_older_than_a_guard_page_keeps_its_function() {
    in_own_process(|| {
        let cache = cache();
        let function = Function::calling_back(&cache);
        let reclaim = || {
            function.free(&cache);
            assert_eq!(cache.reclaim().unwrap().freed, 0);
        };
        on_clean_stack(|| function.inside(|| under_a_guard(reclaim)));
    });
}

#[test]
fn frame_that_is_younger_than_a_guard_page_keeps_its_function_while_the_thread_is_on_a_fiber() {
    in_own_process(|| {
        let cache = cache();
        let function = Function::calling_back(&cache);
        let (shared, called) = (cache.clone(), function.clone());
        let _waiter = Waiter::new(move |wait| {
            let mut fiber = Fiber::new(Some(&shared), move |_| wait());
            under_a_guard(|| called.inside(|| _ = fiber.resume()));
        });
        function.free(&cache);
        assert!(function.survives(&cache));
    });
}
