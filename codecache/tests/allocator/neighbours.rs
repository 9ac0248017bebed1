//! Unknown stacks that run none of the cache's code, but lie just before another stack's return address.

use crate::support::*;
use corosensei::stack::{Stack, StackPointer};
use std::time::Instant;
use testkit::host::code;

const WORDS: usize = 16 << 10;

/// A stack with no guard, as from `malloc`. So many words of `filler` follow it, and then a return address.
struct Crowded(Vec<u128>);

impl Crowded {
    fn new(function: &Function, filler: u128, count: usize) -> Self {
        let returns_to = function.address() + code::UP_TO_THE_CALL.len();
        Self([vec![0; WORDS], vec![filler; count], vec![returns_to as u128]].concat())
    }
}

// SAFETY: its first `WORDS` are far more than a fiber here uses.
unsafe impl Stack for Crowded {
    fn base(&self) -> StackPointer {
        self.limit().saturating_add(WORDS * size_of::<u128>())
    }

    fn limit(&self) -> StackPointer {
        StackPointer::new(self.0.as_ptr().expose_provenance()).unwrap()
    }
}

#[test]
fn frames_beyond_the_unused_end_of_the_next_stack_stop_nothing() {
    in_own_process(|| {
        let cache = cache();
        let [neighbours, idle] = [(); 2].map(|()| Function::calling_back(&cache));
        let _waiter = Waiter::new(move |wait| {
            assert!(Fiber::on(Crowded::new(&neighbours, 0, 512), |_| wait()).resume());
        });
        idle.free(&cache);
        assert!(!idle.survives(&cache));
    });
}

#[test]
fn any_thread_may_visit_a_registered_stack() {
    in_own_process(|| {
        let cache = cache();
        let [neighbours, idle] = [(); 2].map(|()| Function::calling_back(&cache));
        let registry = cache.registry().clone();
        let _waiter = Waiter::new(move |wait| {
            let memory = Crowded::new(&neighbours, 1, 1);
            let [low, high] =
                [memory.limit(), memory.base()].map(|it| stackwalk::StackAddr(it.get()));
            // SAFETY: it is never mounted.
            let _stack = unsafe { registry.register_stack(stackwalk::StackBounds { low, high }) };
            assert!(Fiber::on(memory, |_| wait()).resume());
        });
        idle.free(&cache);
        assert!(!idle.survives(&cache));
    });
}

/// Boost.Context goes to a new fiber's stack for a moment, before anybody could have mounted it.
#[test]
fn attached_thread_may_visit_a_stack_that_it_has_not_mounted() {
    in_own_process(|| {
        let (cache, cycles) = (cache(), AtomicUsize::new(0));
        let [neighbours, idle] = [(); 2].map(|()| Function::calling_back(&cache));
        idle.free(&cache);
        let linger = |_: &dyn Fn()| {
            let began = Instant::now();
            while began.elapsed() < Duration::from_millis(2) {}
        };
        let visit = |carrier: stackwalk::Carrier| {
            while cycles.load(SeqCst) < 20 {
                let mut fiber = Fiber::on(Crowded::new(&neighbours, 1, 1), linger);
                carrier.safepoint();
                fiber.resume();
            }
        };
        let failures = thread::scope(|scope| {
            scope.spawn(|| cache.attach(visit).unwrap());
            let mut failures = 0;
            while cycles.load(SeqCst) < 20 {
                failures += usize::from(on_clean_stack(|| cache.reclaim()).is_err());
                cycles.fetch_add(1, SeqCst);
            }
            failures
        });
        assert_eq!((failures, idle.is_reclaimed()), (0, true));
    });
}
