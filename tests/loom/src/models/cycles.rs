//! Cycles that follow, meet and interrupt one another, and other walks.

use crate::harness::{check, check_with};
use codecache::{Error, Slice};
use loom::sync::Notify;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

/// The first cycle cleans the stack while it is being dirtied again.
#[test]
fn two_cycles_in_a_row() {
    check(|m| {
        let (f, g) = (m.function(), m.function());
        let mut task = m.task_in(&g);
        m.race()
            .carrier(|c| {
                c.resume(&mut task, |c| c.call(&f));
            })
            .thread(|| {
                m.unload(&g);
                m.unload(&f);
            })
            .run();
    });
}

#[test]
fn concurrent_retirement() {
    check(|m| {
        let f = m.function();
        m.race()
            .carrier(|c| {
                c.call(&f);
            })
            .thread(|| _ = f.retire())
            .thread(|| m.reclaim())
            .run();
    });
}

/// Both are carriers, so each cycle needs an answer from the caller that waits for it.
#[test]
fn two_callers_of_reclaim() {
    check(|m| {
        let f = m.function();
        m.race()
            .carrier(|c| {
                c.call(&f);
                m.reclaim();
            })
            .carrier(|_| m.unload(&f))
            .run();
    });
}

/// With no budget, a slice is one step.
#[test]
fn cycle_in_slices() {
    check(|m| {
        let f = m.function();
        let (mut first, _second) = (m.task_in(&f), m.task_in(&m.function()));
        f.retire();
        m.race()
            .carrier(|c| {
                c.resume(&mut first, |c| c.return_from_all());
            })
            .thread(|| {
                let budgets = [Duration::ZERO, Duration::ZERO, Duration::ZERO, Duration::MAX];
                let mut slices = budgets.into_iter().map(|budget| m.cache.advance(budget).unwrap());
                assert_eq!(slices.next(), Some(Slice::Unfinished));
                assert!(slices.any(|slice| slice != Slice::Unfinished), "the cycle did not end");
            })
            .run();
    });
}

/// A late answer to the first cycle must not pass for an answer to the second.
#[test]
fn abandoned_cycle_and_another() {
    check_with(
        |config| config.deadline = Duration::ZERO,
        |m| {
            let (f, mut task) = (m.function(), m.task());
            let try_to_reclaim = || match m.cache.reclaim() {
                Ok(_) | Err(Error::Registry(stackwalk::Error::Unreachable { .. })) => {}
                Err(error) => panic!("{error}"),
            };
            m.race()
                .carrier(|c| c.resume(&mut task, |c| c.call(&f)))
                .thread(|| {
                    try_to_reclaim();
                    f.retire();
                    try_to_reclaim();
                })
                .run();
        },
    );
}

/// It also leaves the stack dirty for the cycle that follows.
#[test]
fn walk_of_all_stacks_sees_each_once() {
    check(|m| {
        let (f, g) = (m.function(), m.function());
        let mut task = m.task_in(&g);
        m.reclaim();
        let id = task.id();
        m.race()
            .carrier(|c| {
                c.resume(&mut task, |c| c.call(&f));
            })
            .thread(|| {
                let mut seen = Vec::new();
                let options = m.cache.walk_options();
                let walked = m.cache.registry().walk_all_stack_frames(&options, |stack, frames| {
                    seen.push((stack.id == id, frames.last().and_then(|frame| frame.code())));
                    ControlFlow::Continue(())
                });
                walked.unwrap();
                seen.sort();
                assert_eq!(seen, [(false, None), (true, Some(g.address()))]);
                m.unload(&f);
            })
            .run();
    });
}

/// The second cycle may find the carrier asleep in the middle of a mount, and walk it on its behalf.
#[test]
fn late_carrier_makes_way() {
    check_with(
        |config| config.make_way_after = Some(Duration::ZERO),
        |m| {
            let (f, mut task) = (m.function(), m.task());
            m.race()
                .busy_carrier(|c| {
                    c.resume(&mut task, |c| {
                        c.call(&f);
                        // Loom would not otherwise go back to a walker that has yielded.
                        loom::thread::yield_now();
                    });
                })
                .thread(|| {
                    m.reclaim();
                    m.unload(&f);
                })
                .run();
        },
    );
}

/// The helper takes a share, and leaves after its first stack. Loom does not see shares being taken, so the walker
/// yields as it calls.
#[test]
fn helper_marks_beside_a_mount() {
    check(|m| {
        let (f, g, h) = (m.function(), m.function(), m.function());
        let (_first, _second, _third) = (m.task_in(&g), m.task_in(&g), m.task_in(&g));
        let (_fourth, mut task, _last) = (m.task_in(&g), m.task_in(&f), m.task_in(&h));
        let (called, is_first) = (Arc::new(Notify::new()), AtomicBool::new(true));
        let call = called.clone();
        let wake: Arc<dyn Fn() + Send + Sync> = Arc::new(move || {
            if is_first.swap(false, Relaxed) {
                call.notify();
                loom::thread::yield_now();
            }
        });
        m.cache.registry().add_helper(Arc::downgrade(&wake));
        let _retired = (f.retire(), g.retire(), h.retire());
        m.race()
            .busy_carrier(|c| c.finish(&mut task))
            .thread(|| m.reclaim())
            .thread(|| {
                called.wait();
                m.cache.registry().help(|| true);
            })
            .run();
    });
}
