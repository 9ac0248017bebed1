//! Stacks that are left while a panic unwinds them.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;
use std::thread;

use continuations::{Continuation, Resumed, StackConfig, Suspender};
use stackwalk::{Carrier, Registry};

use crate::support::{in_every_setting, new_pool};

/// Calls `work` from a destructor, during a panic that it then catches.
fn while_unwinding(work: impl FnMut()) {
    let caught = panic::catch_unwind(AssertUnwindSafe(|| {
        let _guard = testkit::OnDrop(work);
        panic::resume_unwind(Box::new(7))
    }));
    assert_eq!(caught.unwrap_err().downcast_ref(), Some(&7));
}

fn with_continuation(
    body: fn(&Suspender<(), bool>),
    test: impl FnOnce(&mut Continuation<(), bool>, Carrier),
) {
    let registry = Registry::new();
    let pool = new_pool(&registry, StackConfig::default().unwind_on_drop());
    let body = move |suspender: &Suspender<(), bool>, ()| {
        body(suspender);
        thread::panicking()
    };
    registry.attach(|carrier| test(&mut Continuation::new(&pool, body).unwrap(), carrier)).unwrap();
    assert!(!thread::panicking());
}

#[test]
fn panics_of_a_suspended_continuation_do_not_poison_its_resumer() {
    let body = |suspender: &Suspender<(), bool>| {
        while_unwinding(|| {
            suspender.suspend(thread::panicking());
            while_unwinding(|| suspender.suspend(thread::panicking()));
            suspender.suspend(thread::panicking());
        });
    };
    with_continuation(body, |continuation, carrier| {
        let mutex = Mutex::new(());
        for _ in 0..3 {
            let _guard = mutex.lock().unwrap();
            assert_eq!(continuation.resume(carrier, ()), Resumed::Suspended(true));
            assert!(!thread::panicking());
        }
        assert_eq!(continuation.resume(carrier, ()), Resumed::Returned(false));
        assert!(!mutex.is_poisoned());
    });
}

#[test]
fn continuation_that_is_dropped_in_the_middle_of_its_own_unwinding_is_leaked() {
    let body = |suspender: &Suspender<(), bool>| while_unwinding(|| suspender.suspend(true));
    with_continuation(body, |continuation, carrier| {
        assert_eq!(continuation.resume(carrier, ()), Resumed::Suspended(true));
    });
}

#[test]
fn resumer_that_is_unwinding_keeps_its_own_panic() {
    let body = |suspender: &Suspender<(), bool>| {
        suspender.suspend(false);
        while_unwinding(|| suspender.suspend(true));
    };
    with_continuation(body, |continuation, carrier| {
        let mut seen = None;
        while_unwinding(|| seen = Some((continuation.resume(carrier, ()), thread::panicking())));
        assert_eq!(seen, Some((Resumed::Suspended(false), true)));
        assert_eq!(continuation.resume(carrier, ()), Resumed::Suspended(true));
        assert!(!thread::panicking());
        assert_eq!(continuation.resume(carrier, ()), Resumed::Returned(false));
    });
}

#[test]
fn continuation_and_its_resumer_can_both_be_unwinding() {
    let body = |suspender: &Suspender<(), bool>| {
        let inherited = thread::panicking();
        while_unwinding(|| suspender.suspend(inherited));
    };
    with_continuation(body, |continuation, carrier| {
        let mut seen = None;
        while_unwinding(|| seen = Some((continuation.resume(carrier, ()), thread::panicking())));
        assert_eq!((seen, thread::panicking()), (Some((Resumed::Suspended(false), true)), false));
    });
}

#[test]
fn panic_goes_with_a_task_that_yields_while_it_unwinds() {
    /// Not inlined, since a task may change threads.
    #[inline(never)]
    fn is_panicking() -> u64 {
        thread::panicking().into()
    }

    in_every_setting(|runtime| {
        let answers = Vec::from_iter((0..8).map(|_| {
            runtime.ask(|runtime| {
                let mut seen = 0;
                for _ in 0..10 {
                    while_unwinding(|| {
                        runtime.yield_now();
                        seen += is_panicking();
                    });
                    runtime.yield_now();
                    seen += 100 * is_panicking();
                }
                seen
            })
        }));
        answers.iter().for_each(|answer| assert_eq!(answer.recv(), Ok(10)));
    });
}
