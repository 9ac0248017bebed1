//! Upcalls, idle threads, foreign fibers, paired switches and shared registries against a cycle.

use crate::harness::{Guest, Model, check, check_with};
use codecache::{Reclaimer, Slice};
use stackwalk::Outgoing;
use stackwalk::sync::ON_FOREIGN_FIBERS;
use std::ops::ControlFlow;
use std::time::Duration;

fn calls_in_an_upcall(m: &Model) {
    let f = m.function();
    m.race()
        .busy_carrier(|c| {
            c.upcall(|c| {
                c.call(&f);
                c.safepoint();
                c.return_from_all();
            })
        })
        .thread(|| m.unload(&f))
        .run();
}

#[test]
fn upcall() {
    check(calls_in_an_upcall);
}

#[test]
fn upcall_against_a_stop() {
    check_with(|config| config.reclaimer = Reclaimer::StopTheWorld, calls_in_an_upcall);
}

#[test]
fn frame_older_than_an_upcall() {
    check(|m| {
        let f = m.function();
        m.race()
            .busy_carrier(|c| {
                c.call(&f);
                c.upcall(|c| c.safepoint());
                c.return_from_all();
            })
            .thread(|| m.unload(&f))
            .run();
    });
}

/// The carrier is blocked in its own registry meanwhile, and comes back through an upcall.
#[test]
fn call_through_another_cache() {
    check(|m| {
        let (f, other) = (m.function(), m.other_cache(None));
        m.race()
            .busy_carrier(|c| {
                let call_back = |_| {
                    m.attach(|c| {
                        c.call(&f);
                        c.safepoint();
                    })
                };
                other.attach(call_back).unwrap();
                c.call(&f);
            })
            .thread(|| m.unload(&f))
            .run();
    });
}

#[test]
fn idle_thread_attaches() {
    check(|m| {
        let (f, mut task) = (m.function(), m.task());
        m.race()
            .idle_thread(|| m.attach(|c| c.resume(&mut task, |c| c.call(&f))))
            .thread(|| m.unload(&f))
            .run();
    });
}

/// The block parks the fiber, and its end mounts it again.
#[test]
fn foreign_fiber_blocks() {
    ON_FOREIGN_FIBERS.set(true);
    check(|m| {
        let f = m.function();
        let call_and_block = |c: &mut Guest<'_>| {
            c.call(&f);
            c.block();
        };
        m.race().idle_thread(|| m.attach(call_and_block)).thread(|| m.unload(&f)).run();
    });
}

/// Its thread leaves the registry as it parks.
#[test]
fn foreign_fiber_parks() {
    ON_FOREIGN_FIBERS.set(true);
    check(|m| {
        let f = m.function();
        m.race().busy_carrier(|c| c.call(&f)).thread(|| m.unload(&f)).run();
    });
}

/// One fiber parks as another, which the walker may have yet to reach, takes its place.
#[test]
fn transfer() {
    check(|m| {
        let (f, mut first) = (m.function(), m.task());
        let mut second = m.task_in(&m.function());
        m.race()
            .busy_carrier(|c| {
                c.switch_to(Outgoing::Parks, Some(&mut first), |c| c.call(&f));
                c.switch_to(Outgoing::Parks, Some(&mut second), |c| c.return_from_all());
                c.switch_to(Outgoing::Ends, None, |_| ());
            })
            .thread(|| m.unload(&f))
            .run();
    });
}

/// The other cache may clean the stack before, between or after this one's cycle and its run.
#[test]
fn other_cache_cleans_a_stack() {
    check(|m| {
        let (f, other) = (m.function(), m.other_cache(Some(m.cache.registry())));
        let mut task = m.task();
        m.race()
            .busy_carrier(|c| c.resume(&mut task, |c| c.call(&f)))
            .thread(|| {
                other.reclaim().unwrap();
                m.unload(&f);
            })
            .run();
    });
}

#[test]
fn mount_of_a_stack_in_the_backlog() {
    check(|m| {
        let (f, other) = (m.function(), m.other_cache(Some(m.cache.registry())));
        let mut task = m.task_in(&f);
        other.reclaim().unwrap();
        f.retire();
        m.race()
            .carrier(|c| c.resume(&mut task, |c| c.return_from_all()))
            .thread(|| m.reclaim())
            .run();
    });
}

/// The walk marks for the cycle, whose next slice only sweeps.
#[test]
fn walk_finishes_a_slice() {
    check(|m| {
        let f = m.function();
        let (mut first, _second) = (m.task_in(&f), m.task_in(&m.function()));
        f.retire();
        m.race()
            .busy_carrier(|c| c.resume(&mut first, |c| c.return_from_all()))
            .thread(|| {
                assert_eq!(m.cache.advance(Duration::ZERO).unwrap(), Slice::Unfinished);
                let (registry, options) = (m.cache.registry(), m.cache.walk_options());
                registry.walk_all_stack_frames(&options, |_, _| ControlFlow::Break(())).unwrap();
                assert_ne!(m.cache.advance(Duration::MAX).unwrap(), Slice::Unfinished);
            })
            .run();
    });
}

#[test]
fn thread_ends_inside_its_scopes() {
    check(|m| {
        let f = m.function();
        let mut task = m.task_in(&f);
        f.retire();
        m.race().thread(|| m.end_thread_on(&mut task)).thread(|| m.reclaim()).run();
    });
}

/// Loom cannot lose a thread, so the cycle's goes on, as one that the child had started would.
#[test]
fn take_over_after_a_fork() {
    check(|m| {
        let (f, g) = (m.function(), m.function());
        let (mut running, _parked) = (m.task(), m.task_in(&g));
        g.retire();
        let fork = |c: &mut Guest<'_>| {
            c.call(&f);
            if let Some(frozen) = stackwalk::internal::fork::Frozen::new(m.cache.registry()) {
                // SAFETY: no other thread is a carrier, or holds anything of a frozen registry.
                unsafe { frozen.take_over() };
            }
            c.safepoint();
        };
        m.race().carrier(|c| c.resume(&mut running, fork)).thread(|| m.unload(&f)).run();
    });
}
