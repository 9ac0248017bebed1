//! Invalidation against mounts and cycles.

use crate::harness::check;
use std::cell::Cell;
use std::time::Duration;

/// No walk looks at the stack. Whenever it is mounted, it lands or the body is still there.
#[test]
fn mount_of_a_summarised_stack() {
    check(|m| {
        let f = m.function_with_landing();
        let mut task = m.task_in(&f);
        m.reclaim();
        m.race()
            .carrier(|c| c.finish(&mut task))
            .thread(|| {
                m.invalidate(&f);
                m.reclaim();
            })
            .run();
    });
}

/// It is diverted by a handshake, by the barrier or by the walker.
#[test]
fn mount_of_a_dirty_stack() {
    check(|m| {
        let f = m.function_with_landing();
        let mut task = m.task_in(&f);
        m.race()
            .carrier(|c| c.finish(&mut task))
            .thread(|| {
                m.invalidate(&f);
                m.reclaim();
            })
            .run();
    });
}

/// Two stacks hold the same return address, into bodies that lay there in turn.
#[test]
fn reused_address() {
    check(|m| {
        let earlier = m.function_with_landing();
        let mut old = m.task_in(&earlier);
        m.reclaim();
        m.invalidate(&earlier);
        m.reclaim();
        let f = m.function_with_landing();
        assert_eq!(f.address(), earlier.address());
        let mut new = m.task_in(&f);
        m.reclaim();
        m.race()
            .busy_carrier(|c| {
                c.finish(&mut new);
                c.finish(&mut old);
            })
            .thread(|| {
                m.invalidate(&f);
                m.reclaim();
            })
            .run();
    });
}

/// The open cycle has had the carrier's answer, and trusts the summary of a stack that was mounted since.
#[test]
fn invalidation_between_slices() {
    check(|m| {
        let f = m.function_with_landing();
        let mut task = m.task_in(&f);
        m.unload(&f);
        m.race()
            .carrier(|c| {
                c.resume(&mut task, |c| {
                    // Only so that the other thread can run here.
                    let _ = m.cache.stats();
                    c.return_from_all();
                });
            })
            .thread(|| {
                let _ = m.cache.advance(Duration::ZERO).unwrap();
                m.invalidate(&f);
                let _ = m.cache.advance(Duration::MAX).unwrap();
            })
            .run();
    });
}

/// The walker leaves a blocked thread's frames alone. Their body stays, and they land all the same.
#[test]
fn backtrace_of_a_blocked_thread() {
    check(|m| {
        stackwalk::internal::expect_unwinders(m.cache.registry());
        let (f, cannot_run) = (m.function_with_landing(), Cell::new(false));
        m.race()
            .busy_carrier(|c| {
                if f.cell().load() == codecache::CodeAddr(0) {
                    return;
                }
                c.enter(f.address());
                c.block_for_a_backtrace();
                let must_land = cannot_run.get();
                assert!(c.lands() || !must_land, "an invalidated frame went on");
            })
            .thread(|| {
                m.invalidate(&f);
                cannot_run.set(m.cache.await_invalidations().unwrap().is_empty());
                m.reclaim();
            })
            .run();
    });
}
