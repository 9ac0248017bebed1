//! A stack that is dropped while parked is unwound and reused, or else leaked and counted.

use std::arch::naked_asm;
use std::hint::black_box;
use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc;
use std::thread;

use continuations::{Continuation, StackConfig, StackPool, Suspender};
use stackwalk::{Carrier, Registry, StackAddr};

use crate::support::{Drops, dedicated, descend, new_pool, run, with_pool};

type Park<'a> = &'a Suspender<(), ()>;

#[derive(Debug, PartialEq)]
enum Fate {
    Unwound,
    Leaked,
}

/// A continuation that has a token on its stack, and has parked inside `body`.
fn parked(
    pool: &StackPool,
    drops: &Drops,
    body: impl FnOnce(Park) + 'static,
) -> Continuation<(), ()> {
    let token = drops.token();
    let body = move |suspender: Park, ()| {
        let _token = token;
        body(suspender);
    };
    let mut continuation = Continuation::new(pool, body).unwrap();
    continuation.resume(Carrier::current().unwrap(), ());
    assert!(!continuation.is_finished());
    continuation
}

fn fate(config: StackConfig, body: fn(Park)) -> Fate {
    with_pool(config.max_stacks(1), |pool, _| {
        let drops = Drops::default();
        (0..3).for_each(|_| drop(parked(pool, &drops, body)));
        match (drops.count(), pool.stats().leaked, pool.stats().in_use, thread::panicking()) {
            (3, 0, 0, false) => Fate::Unwound,
            (0, 3, 0, false) => Fate::Leaked,
            other => panic!("{other:?}"),
        }
    })
}

/// By default, and with `unwind_on_drop`.
fn fates(body: fn(Park)) -> [Fate; 2] {
    [StackConfig::default(), StackConfig::default().unwind_on_drop()].map(|it| fate(it, body))
}

extern "C-unwind" fn park(suspender: Park) {
    suspender.suspend(());
}

#[test]
fn ordinary_frames_are_unwound_at_any_depth() {
    assert_eq!(fates(|it| park(it)), [Fate::Unwound, Fate::Unwound]);
    assert_eq!(fates(|it| descend(2000, 1, &mut || park(it))), [Fate::Unwound, Fate::Unwound]);
}

#[test]
fn frame_without_unwind_information_is_leaked() {
    #[unsafe(naked)]
    extern "C-unwind" fn undescribed(_: Park) {
        #[cfg(all(target_arch = "x86_64", not(windows)))]
        naked_asm!("push rax", "call {}", "pop rax", "ret", sym park);
        #[cfg(all(target_arch = "x86_64", windows))]
        naked_asm!("sub rsp, 40", "call {}", "add rsp, 40", "ret", sym park);
        #[cfg(target_arch = "aarch64")]
        naked_asm!("stp x29, x30, [sp, #-16]!", "bl {}", "ldp x29, x30, [sp], #16", "ret", sym park);
    }
    assert_eq!(fates(|it| undescribed(it)), [Fate::Leaked, Fate::Leaked]);
}

#[test]
fn frame_that_a_panic_cannot_leave_is_leaked() {
    extern "C" fn bare(suspender: Park) {
        park(suspender);
    }
    /// Its table shows only a cleanup.
    extern "C" fn with_a_destructor(suspender: Park) {
        let _local = black_box(Box::new(1));
        park(suspender);
    }
    let bodies: [fn(Park); 4] = [
        |it| bare(it),
        |it| with_a_destructor(it),
        |it| black_box(bare as extern "C" fn(Park))(it),
        |it| black_box(with_a_destructor as extern "C" fn(Park))(it),
    ];
    for body in bodies {
        assert_eq!(fates(body), [Fate::Leaked, Fate::Leaked]);
    }
}

#[test]
fn frame_that_catches_panics_is_unwound_only_on_request() {
    extern "C" fn boundary(suspender: Park) {
        _ = panic::catch_unwind(AssertUnwindSafe(|| park(suspender)));
    }
    assert_eq!(fates(|it| boundary(it)), [Fate::Leaked, Fate::Unwound]);
    let stubborn = |it: Park| loop {
        boundary(it);
    };
    assert_eq!(fate(StackConfig::default(), stubborn), Fate::Leaked);
}

#[test]
fn stack_that_is_nearly_full_is_leaked() {
    fn fill(suspender: Park) {
        if StackAddr::of_caller().0 - suspender.bounds().low.0 < 20 << 10 {
            park(suspender);
        } else {
            descend(1, 1, &mut || fill(suspender));
        }
    }
    assert_eq!(fate(StackConfig::default().size(64 << 10), fill), Fate::Leaked);
}

#[test]
fn scoped_thread_can_go_on_reading_a_dropped_stack() {
    let ((go, gate), (tell, told)) = (mpsc::channel(), mpsc::channel());
    with_pool(StackConfig::default(), |pool, _| {
        parked(pool, &Drops::default(), move |suspender| {
            let word = &black_box(0x5eed);
            thread::scope(|scope| {
                scope.spawn(move || tell.send(gate.recv().map(|()| *word)));
                park(suspender);
            });
        });
    });
    go.send(()).unwrap();
    assert_eq!(told.recv(), Ok(Ok(0x5eed)));
}

#[test]
fn unwinding_drops_the_continuations_that_a_stack_owns() {
    fn nest(pool: &StackPool, drops: &Drops, depth: usize) -> Continuation<(), ()> {
        let (inner_pool, inner_drops) = (pool.clone(), drops.clone());
        parked(pool, drops, move |suspender| {
            let _inner = (depth > 1).then(|| Box::new(nest(&inner_pool, &inner_drops, depth - 1)));
            park(suspender);
        })
    }
    with_pool(StackConfig::default(), |pool, _| {
        let drops = Drops::default();
        drop(nest(pool, &drops, 100));
        assert_eq!(
            (drops.count(), pool.stats(), thread::panicking()),
            (100, Default::default(), false)
        );
    });
}

#[test]
fn stack_is_unwound_wherever_it_is_dropped() {
    let (registry, drops) = (Registry::new(), Drops::default());
    let pool = new_pool(&registry, StackConfig::default());
    let new = || registry.attach(|_| parked(&pool, &drops, |it| park(it))).unwrap();
    drop(new());
    Registry::new().attach(|_| drop(new())).unwrap();
    registry.attach(|_| stackwalk::blocking(|| drop(new()))).unwrap();
    let held = AssertUnwindSafe(new());
    let fail = move || {
        let _held = held;
        panic::resume_unwind(Box::new(()))
    };
    panic::catch_unwind(fail).unwrap_err();
    assert_eq!((drops.count(), pool.stats()), (4, Default::default()));
}

#[test]
fn scheduler_counts_the_tasks_that_it_could_not_unwind() {
    extern "C" fn wait(never: &crate::support::Chan) {
        _ = never.recv();
    }
    let runtime = run(dedicated(1).stacks(StackConfig::default()), |runtime| {
        let [first, second] = [(); 2].map(|()| runtime.channel(0));
        runtime.go(move |_| wait(&first));
        runtime.go(move |_| _ = second.recv());
        runtime.await_channel_waiters(2);
        runtime.clone()
    });
    assert_eq!(runtime.stacks_leaked(), 1);
}
