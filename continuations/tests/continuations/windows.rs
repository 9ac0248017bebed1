//! Pooled stacks are as Windows expects a thread's to be.

use std::hint::black_box;
use std::process::Command;

use continuations::{Continuation, Resumed, StackConfig, Suspender};
use stackwalk::{Registry, StackBounds};
use testkit::windows::protection;

use crate::support::new_pool;

#[test]
fn information_block_follows_each_switch() {
    let registry = Registry::new();
    let (pool, outside) = (new_pool(&registry, StackConfig::default()), StackBounds::of_caller());
    let body = |suspender: &Suspender<(), ()>, ()| loop {
        let (block, own) = (StackBounds::of_caller(), suspender.bounds());
        assert!(
            own.high.0 - block.high.0 < 64 && own.low.0 - block.low.0 < 64 << 10,
            "{block:?} {own:?}"
        );
        suspender.suspend(());
    };
    let mut continuation = Continuation::new(&pool, body).unwrap();
    for _ in 0..2 {
        registry.attach(|carrier| continuation.resume(carrier, ())).unwrap();
        assert_eq!(StackBounds::of_caller(), outside);
    }
}

/// The compiler probes each page of its frame.
#[inline(never)]
fn inside_a_large_frame<R>(work: impl FnOnce() -> R) -> R {
    let mut frame = std::mem::MaybeUninit::<[u8; 400 << 10]>::uninit();
    black_box(&mut frame);
    let result = work();
    black_box(&frame);
    result
}

#[test]
fn stack_grows_for_a_large_frame_and_a_panic_each_time_that_it_is_reused() {
    let registry = Registry::new();
    let pool = new_pool(&registry, StackConfig::default());
    let body = |suspender: &Suspender<(), (usize, bool, bool)>, ()| {
        let deep = suspender.bounds().high.0 - (300 << 10);
        let before = protection(deep).is_some();
        assert!(inside_a_large_frame(|| std::panic::catch_unwind(|| std::panic::resume_unwind(
            Box::new(())
        ))
        .is_err()));
        (deep, before, protection(deep).is_some())
    };
    let runs = [(); 3].map(|()| {
        registry.attach(|it| Continuation::new(&pool, body).unwrap().resume(it, ())).unwrap()
    });
    let Resumed::Returned((deep, ..)) = runs[0] else { panic!("{runs:?}") };
    assert!(runs.iter().all(|run| *run == Resumed::Returned((deep, false, true))), "{runs:?}");
}

#[test]
fn overflow_is_reported_as_one() {
    const MARK: &str = "EXUVIA_TEST_OVERFLOW";
    const STACK_OVERFLOW: u32 = 0xc000_00fd;
    if std::env::var_os(MARK).is_some() {
        let registry = Registry::new();
        let pool = new_pool(&registry, StackConfig::default().size(256 << 10));
        let mut deep =
            Continuation::<(), ()>::new(&pool, |_, ()| inside_a_large_frame(|| ())).unwrap();
        registry.attach(|carrier| deep.resume(carrier, ())).unwrap();
        return;
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    let output = child
        .args(["--exact", "windows::overflow_is_reported_as_one"])
        .env(MARK, "1")
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(STACK_OVERFLOW.cast_signed()), "{output:?}");
}
