//! Carriers that a cycle leaves dormant, against the cycles that pass over them (rule 29).

use crate::harness::{Guest, Model, check};
use codecache::Slice;
use std::cell::Cell;
use std::time::Duration;

/// Races a carrier against `cycles`. Their thread and the model's own are attached too, which makes more than a few.
fn among_many(m: &Model, carrier: impl FnOnce(&mut Guest<'_>), cycles: impl FnOnce()) {
    m.cache.registry().attach_thread().unwrap();
    m.race().busy_carrier(carrier).idle_thread(cycles).run();
    m.cache.registry().detach_thread();
}

#[test]
fn sleeps_through_a_cycle() {
    check(|m| {
        let f = m.function();
        let carrier = |c: &mut Guest<'_>| {
            c.call(&f);
            c.block();
            c.return_from_all();
        };
        among_many(m, carrier, || {
            m.reclaim();
            m.unload(&f);
        });
    });
}

/// Nobody has announced the walk to it, and it must still know of the barrier.
#[test]
fn wakes_and_mounts() {
    check(|m| {
        let f = m.function();
        let mut task = m.task_in(&f);
        f.retire();
        let carrier = |c: &mut Guest<'_>| {
            c.block();
            c.finish(&mut task);
        };
        among_many(m, carrier, || m.reclaim());
    });
}

/// The first slice asks only two of the three, and the carrier runs on meanwhile as if there were no walk.
#[test]
fn is_asked_in_a_later_slice() {
    check(|m| {
        let (f, mut task) = (m.function(), m.task());
        let carrier = |c: &mut Guest<'_>| {
            c.resume(&mut task, |c| c.call(&f));
            c.block();
        };
        m.cache.registry().attach_thread().unwrap();
        let cycle = || {
            f.retire();
            assert_eq!(m.cache.advance(Duration::ZERO).unwrap(), Slice::Unfinished);
            assert_ne!(m.cache.advance(Duration::MAX).unwrap(), Slice::Unfinished);
        };
        m.race().idle_thread(cycle).busy_carrier(carrier).run();
        m.cache.registry().detach_thread();
    });
}

#[test]
fn is_invalidated() {
    check(|m| {
        // From here on the registry has an editor, and only its version changes.
        let earlier = m.function_with_landing();
        m.invalidate(&earlier);
        m.reclaim();
        let (f, has_walked) = (m.function_with_landing(), Cell::new(false));
        let carrier = |c: &mut Guest<'_>| {
            if f.cell().load() == codecache::CodeAddr(0) {
                return;
            }
            c.enter(f.address());
            c.block();
            let must_land = has_walked.get();
            assert!(c.lands() || !must_land, "an invalidated frame went on");
        };
        among_many(m, carrier, || {
            m.reclaim();
            m.invalidate(&f);
            m.reclaim();
            has_walked.set(true);
        });
    });
}
