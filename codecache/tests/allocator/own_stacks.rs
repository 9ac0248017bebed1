//! Linux threads whose own stacks are not one plain mapping.

use crate::support::*;
use corosensei::stack::{Stack, StackPointer};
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

/// The addresses of a local variable, as a fiber's stack.
struct Local(std::ops::Range<usize>);

// SAFETY: the test keeps the variable until the fiber has ended, and that needs little room.
unsafe impl Stack for Local {
    fn base(&self) -> StackPointer {
        StackPointer::new(self.0.end & !15).unwrap()
    }

    fn limit(&self) -> StackPointer {
        StackPointer::new(self.0.start.next_multiple_of(16)).unwrap()
    }
}

#[test]
fn frame_that_is_younger_than_a_fibers_stack_keeps_its_function_while_the_thread_is_on_that() {
    in_own_process(|| {
        for sleeps in [true, false] {
            let (cache, flag) = (cache(), Arc::new(AtomicU8::new(0)));
            let function = Function::calling_back(&cache);
            let (shared, called, state) = (cache.clone(), function.clone(), flag.clone());
            let waiter = Waiter::new(move |wait| {
                let mut local = [0_u8; PAGE];
                let (memory, len) = (black_box(&mut local).as_mut_ptr(), local.len());
                // SAFETY: it is removed below.
                unsafe { shared.add_fiber_stack(memory, len) }.unwrap();
                let start = memory.expose_provenance();
                let mut fiber = Fiber::on(Local(start..start + len), move |_| {
                    wait();
                    state.fetch_add(1, SeqCst);
                    while state.load(SeqCst) == 1 {}
                });
                called.inside(|| assert!(fiber.resume()));
                shared.remove_fiber_stack(memory).unwrap();
            });
            let _ends_spinning = testkit::OnDrop(|| flag.store(2, SeqCst));
            if !sleeps {
                waiter.step();
                wait_until(|| flag.load(SeqCst) == 1);
            }
            function.free(&cache);
            assert!(function.survives(&cache), "sleeps: {sleeps}");
        }
    });
}
