//! Processes whose first thread is not the usual one.

use crate::support::*;
use testkit::fork::{fork, join};

fn assert_keeps_and_frees(cache: &CodeCache) {
    let [kept, idle] = [(); 2].map(|()| Function::calling_back(cache));
    let _waiter = Waiter::inside(&kept);
    [&kept, &idle].iter().for_each(|it| it.free(cache));
    assert_eq!((kept.survives(cache), idle.is_reclaimed()), (true, true));
}

/// A test does not run on the main thread, so the child's first thread has a stack of the C library's.
#[test]
fn child_keeps_what_the_forking_thread_will_return_to_from_a_fiber() {
    in_own_process(|| {
        let cache = cache_with(|it| it.inheritable = true);
        assert_keeps_and_frees(&cache);
        join(fork(), || {
            let (function, shared) = (Function::calling_back(&cache), cache.clone());
            let called = function.clone();
            let mut fiber = Fiber::new(Some(&cache), move |_| {
                called.free(&shared);
                assert!(called.survives(&shared));
                assert_keeps_and_frees(&shared);
            });
            function.inside(|| assert!(fiber.resume()));
        });
    });
}

#[test]
fn freeing_goes_on_after_the_first_thread_has_exited() {
    in_own_process(|| {
        join(fork(), || {
            thread::spawn(|| {
                let state = || std::fs::read_to_string("/proc/self/status").unwrap();
                wait_until(|| state().contains("State:\tZ"));
                join(None, || assert_keeps_and_frees(&cache()));
            });
            // SAFETY: it ends this thread alone, and nothing borrows from its stack.
            unsafe { libc::syscall(libc::SYS_exit, 0) };
        });
    });
}
