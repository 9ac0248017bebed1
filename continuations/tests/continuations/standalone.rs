//! Continuations without a scheduler.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::thread;

use continuations::{Continuation, Portable, Resumed, StackConfig, StackPool, Suspender};
use stackwalk::{Carrier, Registry};

use crate::support::{Drops, descend, new_pool, with_pool};

/// A continuation that is suspended with a token on its stack, and the base of that stack.
fn parked(pool: &StackPool, carrier: Carrier, drops: &Drops) -> (Continuation<(), usize>, usize) {
    let token = drops.token();
    let mut continuation = Continuation::new(pool, move |suspender, ()| {
        let _token = token;
        suspender.suspend(suspender.bounds().high.0);
        0
    })
    .unwrap();
    let Resumed::Suspended(address) = continuation.resume(carrier, ()) else { panic!("returned") };
    (continuation, address)
}

#[test]
fn owned_values_pass_both_ways() {
    with_pool(StackConfig::default(), |pool, carrier| {
        let mut join = Continuation::new(pool, |suspender, first: String| {
            let second = suspender.suspend(first.to_uppercase());
            first + &second
        })
        .unwrap();
        assert_eq!(join.resume(carrier, "ex".into()), Resumed::Suspended("EX".into()));
        assert!(!join.is_finished() && join.stack_id().is_some());
        assert_eq!(join.resume(carrier, "uvia".into()), Resumed::Returned("exuvia".into()));
        assert!(join.is_finished() && join.stack_id().is_none());
    });
}

#[test]
fn suspend_leaves_only_the_innermost() {
    with_pool(StackConfig::default(), |pool, carrier| {
        let mut inner =
            Continuation::new(pool, |suspender, x: u32| suspender.suspend(x + 1) * 2).unwrap();
        let mut outer = Continuation::new(pool, move |suspender, x: u32| {
            assert_eq!(inner.resume(carrier, x), Resumed::Suspended(2));
            assert_eq!(inner.resume(carrier, suspender.suspend(100)), Resumed::Returned(14));
            200
        })
        .unwrap();
        assert_eq!(outer.resume(carrier, 1), Resumed::Suspended(100));
        assert_eq!(outer.resume(carrier, 7), Resumed::Returned(200));
    });
}

#[test]
fn portable_continuation_reads_the_carrier_that_resumed_it() {
    let registry = Registry::new();
    let pool = new_pool(&registry, StackConfig::default());
    let body = Continuation::new(&pool, |suspender, ()| {
        let carrier = Carrier::current().unwrap();
        (0..3).for_each(|_| suspender.suspend(carrier.id()));
        carrier.id()
    });
    // SAFETY: it holds only a `Carrier`, which is made to migrate.
    let mut traveller = unsafe { Portable::new(body.unwrap()) };
    for _ in 0..4 {
        let mut visit = |carrier: Carrier| {
            let (Resumed::Suspended(seen) | Resumed::Returned(seen)) =
                traveller.resume(carrier, ());
            assert_eq!(seen, carrier.id());
        };
        thread::scope(|scope| drop(scope.spawn(|| registry.attach(&mut visit).unwrap())));
    }
    assert!(traveller.is_finished());
}

#[test]
fn panic_reaches_the_resumer_and_frees_the_stack() {
    with_pool(StackConfig::default().max_stacks(1), |pool, carrier| {
        let mut faulty = Continuation::<(), ()>::new(pool, |_, ()| panic::panic_any(17)).unwrap();
        let payload = panic::catch_unwind(AssertUnwindSafe(|| faulty.resume(carrier, ())));
        assert_eq!(payload.unwrap_err().downcast_ref(), Some(&17));
        let mut next = Continuation::new(pool, |_, ()| 5).unwrap();
        assert_eq!(next.resume(carrier, ()), Resumed::Returned(5));
    });
}

#[test]
#[should_panic = "the continuation has finished"]
fn resuming_a_finished_continuation_panics() {
    with_pool(StackConfig::default(), |pool, carrier| {
        let mut once = Continuation::new(pool, |_, ()| ()).unwrap();
        once.resume(carrier, ());
        once.resume(carrier, ());
    });
}

#[test]
#[should_panic = "its own registry"]
fn carrier_of_another_registry_is_refused() {
    let foreign = new_pool(&Registry::new(), StackConfig::default());
    with_pool(StackConfig::default(), |_, carrier| {
        Continuation::new(&foreign, |_, ()| ()).unwrap().resume(carrier, ());
    });
}

#[test]
#[should_panic = "only from its own stack"]
fn suspender_lent_to_a_nested_continuation_is_refused() {
    with_pool(StackConfig::default(), |pool, carrier| {
        let of_inner = pool.clone();
        let body = move |outer: &Suspender<(), ()>, ()| {
            // Safe code can do the same with a scoped thread-local.
            let lent = std::ptr::from_ref(outer);
            // SAFETY: the outer continuation waits in `resume` meanwhile.
            let inner = Continuation::new(&of_inner, move |_, ()| unsafe { &*lent }.suspend(()));
            inner.unwrap().resume(carrier, ());
        };
        Continuation::new(pool, body).unwrap().resume(carrier, ());
    });
}

#[test]
fn dropping_an_unstarted_continuation_drops_its_body() {
    with_pool(StackConfig::default().max_stacks(1), |pool, _| {
        let drops = Drops::default();
        for _ in 0..3 {
            let token = drops.token();
            Continuation::new(pool, move |_, ()| drop(token)).unwrap();
        }
        assert_eq!(drops.count(), 3);
    });
}

#[test]
fn discarding_reuses_the_stack_without_destructors() {
    // SAFETY: nothing points into the stack.
    with_pool(
        unsafe { StackConfig::default().max_stacks(1).discard_on_drop() },
        |pool, carrier| {
            let drops = Drops::default();
            let addresses = [(); 2].map(|()| parked(pool, carrier, &drops).1);
            assert_eq!((addresses[0], drops.count()), (addresses[1], 0));
        },
    );
}

#[test]
fn destructor_that_suspends_during_unwinding_does_not_abort() {
    struct Stubborn<'a>(&'a continuations::Suspender<(), ()>, Rc<Cell<bool>>);
    impl Drop for Stubborn<'_> {
        fn drop(&mut self) {
            self.1.set(true);
            self.0.suspend(());
        }
    }

    let test = thread::spawn(|| {
        with_pool(StackConfig::default().max_stacks(1), |pool, carrier| {
            let began = Rc::new(Cell::new(false));
            let flag = Rc::clone(&began);
            let mut continuation = Continuation::new(pool, move |suspender, ()| {
                let _stubborn = Stubborn(suspender, flag);
                suspender.suspend(());
            })
            .unwrap();
            continuation.resume(carrier, ());
            drop(continuation);
            assert!(began.get() && !thread::panicking());
            assert_eq!(pool.stats().leaked, 1);
        });
    });
    test.join().unwrap();
}

#[test]
fn stack_is_as_deep_as_configured() {
    with_pool(StackConfig::default().size(16 << 20), |pool, carrier| {
        let mut deep = Continuation::new(pool, |suspender, ()| {
            let bounds = suspender.bounds();
            assert_eq!(bounds.high.0 - bounds.low.0, 16 << 20);
            descend(10_000, 1, &mut || suspender.suspend(()));
        })
        .unwrap();
        assert_eq!(deep.resume(carrier, ()), Resumed::Suspended(()));
        assert_eq!(deep.resume(carrier, ()), Resumed::Returned(()));
    });
}
