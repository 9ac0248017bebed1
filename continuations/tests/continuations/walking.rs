//! Walks find the frames of tasks and continuations, wherever their bytes are.

use stackwalk::internal::DirtyStacks;
use std::collections::HashMap;
use std::hint::black_box;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use continuations::{Continuation, StackConfig};
use stackwalk::{Carrier, CodeAddr, Frame, Registry, StackInfo, WalkOptions, Walker};

use crate::support::{
    FOREVER, compact, dedicated, descend, eventually, in_every_setting, new_pool, run, stacks,
};

/// Addresses that no real word on a stack is likely to have, below where aarch64 keeps signatures.
const CODE: usize = 0x0a5a_5a00_0000;

fn options(walker: Walker) -> WalkOptions {
    let mut options = WalkOptions::new(CodeAddr(CODE)..CodeAddr(CODE + (1 << 20)), walker);
    options.deadline = Duration::from_secs(120);
    options
}

/// Runs `body` inside a frame that either walker reports as `mark`.
fn marked<R>(mark: u64, body: impl FnOnce() -> R) -> R {
    let word = CODE + mark as usize;
    black_box(&word);
    let result = testkit::marked(mark, body);
    black_box(&word);
    result
}

/// Every mark that a walk finds, sorted.
fn marks(registry: &Registry, walker: Walker) -> Vec<u64> {
    let mut marks = Vec::new();
    let outcome = registry.walk_all_stack_frames(&options(walker), |_, frames| {
        marks.extend(frames.iter().filter_map(|frame| match *frame {
            Frame::Marker(mark) => Some(mark),
            Frame::Word(CodeAddr(word)) => Some((word - CODE) as u64),
            _ => None,
        }));
        ControlFlow::Continue(())
    });
    outcome.unwrap();
    marks.sort_unstable();
    marks
}

#[test]
fn every_frame_is_seen_once_while_tasks_switch_and_are_copied() {
    in_every_setting(|runtime| {
        let (pool, ready) = (new_pool(&runtime.registry, stacks()), runtime.channel(16));
        for task in 0..16 {
            let (pool, ready) = (pool.clone(), Arc::clone(&ready));
            runtime.go(move |runtime| {
                let runtime = runtime.clone();
                let churn = move || {
                    ready.send(0).unwrap();
                    for round in 0.. {
                        descend(round % 30, task, &mut || match round % 8 {
                            0 => runtime.sleep(Duration::from_micros(50)).unwrap(),
                            _ => runtime.yield_now(),
                        });
                    }
                };
                let inner = Continuation::new(&pool, move |_, ()| marked(2 * task + 2, churn));
                marked(2 * task + 1, || inner.unwrap().resume(Carrier::current().unwrap(), ()));
            });
        }
        (0..16).for_each(|_| _ = ready.recv());
        let expected: Vec<u64> = (1..=32).collect();
        for _ in 0..25 {
            assert_eq!(marks(&runtime.registry, Walker::Precise), expected);
            let found = marks(&runtime.registry, Walker::Conservative);
            assert!(expected.iter().all(|mark| found.contains(mark)), "{found:?}");
        }
    });
}

#[test]
fn listed_tasks_name_their_own_stacks() {
    in_every_setting(|runtime| {
        let never = runtime.channel(0);
        for label in 1..=400 {
            let never = Arc::clone(&never);
            runtime.try_go(label, move |_| _ = marked(label, || never.recv())).unwrap();
        }
        runtime.await_channel_waiters(400);
        let mut found = HashMap::new();
        let outcome = runtime.registry.stop_the_world(&options(Walker::Precise), |world| {
            runtime.for_each_task(|task| {
                found.insert(task.label, world.frames(task.stack.unwrap()).unwrap().to_vec());
            });
        });
        outcome.unwrap();
        assert_eq!(found, (1..=400).map(|label| (label, vec![Frame::Marker(label)])).collect());
    });
}

#[test]
fn idle_and_blocked_carriers_do_not_hold_up_a_walk() {
    run(dedicated(3), |runtime| {
        runtime.go(|runtime| _ = marked(1, || runtime.block(FOREVER)));
        let gate = runtime.channel(0);
        std::thread::scope(|scope| {
            let native = |_| marked(2, || runtime.enter(|| gate.recv()));
            scope.spawn(move || runtime.registry.attach(native).unwrap());
            eventually("both are seen", || marks(&runtime.registry, Walker::Precise) == [1, 2]);
            gate.send(0).unwrap();
        });
    });
}

#[test]
fn dropped_tasks_and_continuations_hold_no_frames() {
    let registry = run(compact(1, 2), |runtime| {
        for mark in 1..=5 {
            let never = runtime.channel(0);
            runtime.go(move |_| _ = marked(mark, || never.recv()));
        }
        runtime.await_channel_waiters(5);
        runtime.registry.clone()
    });
    assert_eq!(marks(&registry, Walker::Precise), []);

    let pool = new_pool(&registry, StackConfig::default());
    let mut parked =
        Continuation::new(&pool, |inside, ()| marked(9, || inside.suspend(()))).unwrap();
    registry.attach(|carrier| parked.resume(carrier, ())).unwrap();
    assert_eq!(marks(&registry, Walker::Precise), [9]);
    drop(parked);
    assert_eq!(marks(&registry, Walker::Precise), []);
}

#[test]
fn idle_carriers_help_a_long_walk() {
    const TASKS: usize = 3000;
    fn mark(count: u64, park: &dyn Fn()) {
        if count == 0 { park() } else { testkit::marked(count, || mark(count - 1, park)) }
    }
    run(compact(2, 2), |runtime| {
        let never = runtime.channel(0);
        for never in std::iter::repeat_n(never, TASKS) {
            runtime.go(move |_| mark(130, &|| _ = never.recv()));
        }
        runtime.await_channel_waiters(TASKS);
        let (walker, by_carriers, seen) =
            (std::thread::current().id(), AtomicUsize::new(0), AtomicUsize::new(0));
        let visit = |_: &StackInfo, frames: &[Frame]| {
            seen.fetch_add(usize::from(frames.len() == 130), SeqCst);
            if std::thread::current().id() != walker {
                by_carriers.fetch_add(1, SeqCst);
            } else if by_carriers.load(SeqCst) == 0 && seen.load(SeqCst) > 512 {
                // It has called for help by now, and must leave some of the work.
                std::thread::sleep(Duration::from_millis(10));
            }
            ControlFlow::Continue(())
        };
        let options = WalkOptions::new(CodeAddr(1)..CodeAddr(2), Walker::Precise);
        let mut walk = DirtyStacks::new(&runtime.registry).begin(&options, None).unwrap().unwrap();
        walk.finish_with_helpers(|| visit).unwrap();
        assert_eq!(seen.load(SeqCst), TASKS);
        assert!(by_carriers.load(SeqCst) > 0);
    });
}
