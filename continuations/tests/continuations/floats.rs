//! Each side of a switch keeps its floating-point settings.

use std::arch::asm;
use std::panic::{self, AssertUnwindSafe};

use continuations::{Continuation, Resumed, StackConfig, Suspender};
use stackwalk::Carrier;

use crate::support::{in_every_setting, new_pool, stacks, with_pool};

/// What a thread begins with, and then that with other rounding, flushing or precision.
#[cfg(target_arch = "x86_64")]
fn setting(number: u64) -> u64 {
    const CHANGES: [u64; 5] = [0, 0x4000, 0x8040, 0x0400 << 32, 0x2000 | 0x0800 << 32];
    (0x1f80 | if cfg!(windows) { 0x027f } else { 0x037f } << 32) ^ CHANGES[number as usize % 5]
}

#[cfg(target_arch = "aarch64")]
fn setting(number: u64) -> u64 {
    (number % 5) << 22
}

/// Installs `new`, and gives what it replaced. No caller computes in floating point.
fn exchange(new: u64) -> u64 {
    let mut old = 0_u64;
    // SAFETY: it touches only the two words, and the settings unmask no exception.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        asm!("stmxcsr [{0}]", "fnstcw [{0} + 4]", "ldmxcsr [{1}]", "fldcw [{1} + 4]", in(reg) &mut old, in(reg) &new);
        old &= !0x3f;
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        asm!("mrs {0}, fpcr", "msr fpcr, {1}", inout(reg) old, in(reg) new);
    }
    old
}

/// Runs `work` under a setting, and checks that it ends under the same.
fn under<R>(number: u64, work: impl FnOnce() -> R) -> R {
    let outer = exchange(setting(number));
    let result = work();
    assert_eq!(exchange(outer), setting(number));
    result
}

#[test]
fn continuation_begins_with_its_makers_settings_and_neither_side_sees_the_others() {
    with_pool(StackConfig::default(), |pool, carrier| {
        for [maker, own, resumer] in (0..125).map(|n| [n / 25, n / 5, n]) {
            let body = move |suspender: &Suspender<(), u64>, ()| {
                let first = exchange(setting(own));
                suspender.suspend(first);
                exchange(setting(own + 1))
            };
            let mut continuation = under(maker, || Continuation::new(pool, body).unwrap());
            let stops =
                [0, 1].map(|turn| under(resumer + turn, || continuation.resume(carrier, ())));
            assert_eq!(
                stops,
                [Resumed::Suspended(setting(maker)), Resumed::Returned(setting(own))]
            );
        }
    });
}

#[test]
fn panic_and_drop_leave_the_resumer_its_settings() {
    struct Check;
    impl Drop for Check {
        fn drop(&mut self) {
            assert_eq!(exchange(setting(3)), setting(1));
        }
    }

    for config in [StackConfig::default(), stacks()] {
        with_pool(config, |pool, carrier| {
            let body = |suspender: &Suspender<(), ()>, ()| {
                exchange(setting(1));
                let _check = Check;
                suspender.suspend(());
                panic::resume_unwind(Box::new(()))
            };
            let [mut panics, mut dropped] =
                [(); 2].map(|()| Continuation::new(pool, body).unwrap());
            under(2, || (panics.resume(carrier, ()), dropped.resume(carrier, ())));
            under(4, || {
                panic::catch_unwind(AssertUnwindSafe(|| panics.resume(carrier, ()))).unwrap_err()
            });
            under(4, || drop(dropped));
        });
    }
}

#[test]
fn task_and_the_continuations_in_it_keep_their_settings_and_leave_none_behind() {
    in_every_setting(|runtime| {
        let pool = new_pool(&runtime.registry, stacks());
        let answers = Vec::from_iter((0..40).map(|task| {
            let pool = pool.clone();
            runtime.ask(move |runtime| {
                // It ends without putting the first back.
                let first = exchange(setting(task));
                let inside = runtime.clone();
                let body = move |_: &_, ()| (0..5).for_each(|n| under(n, || inside.yield_now()));
                Continuation::new(&pool, body).unwrap().resume(Carrier::current().unwrap(), ());
                runtime.yield_now();
                assert_eq!(exchange(setting(task)), setting(task));
                first
            })
        }));
        let firsts = Vec::from_iter(answers.iter().map(|answer| answer.recv().unwrap()));
        assert_eq!(firsts, [runtime.ask(|_| exchange(setting(0))).recv().unwrap(); 40]);
    });
}
