//! Ways into a body other than its entry: pins, direct calls, orphaned cells and revival.

use crate::harness::check;
use codecache::{Error, Slice};
use std::time::Duration;

/// The pin is gone again by the time of the sweep, and the frame that it let in was not yet there
/// when the carrier answered.
#[test]
fn pin_against_condemn() {
    check(|m| {
        let f = m.function();
        f.retire();
        m.race()
            .carrier(|c| {
                if let Ok(pin) = m.cache.pin(f.id()) {
                    c.enter(pin.address());
                }
            })
            .thread(|| m.reclaim())
            .run();
    });
}

/// The sweep has found no root in the ring by the time that the pin is taken, and has yet to condemn it.
#[test]
fn pin_between_the_slices_of_a_sweep() {
    check(|m| {
        let (mut first, mut second) = (m.reserve(), m.reserve());
        first.calls(second.body()).and(second.calls(first.body())).unwrap();
        let (f, g) = (m.publish(first), m.publish(second));
        for (caller, callee) in [(&f, &g), (&g, &f)] {
            caller.reaches(callee);
            caller.retire();
        }
        // These mark, and gather the ring.
        (0..3)
            .for_each(|_| assert_eq!(m.cache.advance(Duration::ZERO).unwrap(), Slice::Unfinished));
        m.race()
            .carrier(|c| {
                if let Ok(_pin) = m.cache.pin(f.id()) {
                    c.enter(g.address());
                }
            })
            .thread(|| _ = m.cache.advance(Duration::MAX).unwrap())
            .run();
    });
}

/// Only the caller is in the summary. The callee is entered after the stack was accounted for.
#[test]
fn direct_call_from_a_retired_body() {
    check(|m| {
        let f = m.function();
        let caller = m.caller_of(&f).unwrap();
        let mut task = m.task_in(&caller);
        caller.retire();
        m.unload(&f);
        m.race()
            .carrier(|c| {
                c.resume(&mut task, |c| {
                    c.enter(f.address());
                    c.safepoint();
                    c.return_from_all();
                });
            })
            .thread(|| m.reclaim())
            .run();
    });
}

/// The caller is compiled, entered and retired, all within the cycle.
#[test]
fn new_direct_call_against_condemn() {
    check(|m| {
        let f = m.function();
        f.retire();
        m.race()
            .carrier(|c| {
                if let Ok(caller) = m.caller_of(&f) {
                    c.call(&caller);
                    c.enter(f.address());
                }
            })
            .thread(|| m.reclaim())
            .run();
    });
}

/// The cell still leads to the body, for as long as a body that calls through it may run.
#[test]
fn call_through_a_dropped_entry() {
    check(|m| {
        let f = m.function();
        let mut region = m.reserve();
        region.calls_through(&f);
        let (caller, cell) = (m.publish(region), f.cell());
        caller.reaches(&f);
        let mut task = m.task_in(&caller);
        m.unload(&caller);
        m.race()
            .carrier(|c| {
                c.resume(&mut task, |c| {
                    c.enter(cell.load());
                    c.return_from_all();
                });
            })
            .thread(|| {
                drop(f);
                m.reclaim();
            })
            .run();
    });
}

#[test]
fn revival_against_eviction() {
    check(|m| {
        let len = m.cache.capacity() * 2 / 5;
        let evictable = || {
            let function = m.publish(m.cache.reserve(len, 1).unwrap());
            function.set_evictable(true);
            function
        };
        let (f, g) = (evictable(), evictable());
        // Bodies are cooled when another is installed.
        let _h = m.function();
        assert!(f.has_body() && f.cell().load().0 == 0, "`f` should be cold");
        g.set_evictable(false);
        m.race()
            .carrier(|c| {
                if let Some(address) = f.revive() {
                    c.enter(address);
                }
            })
            .thread(|| assert!(matches!(m.cache.reserve(len, 1), Ok(_) | Err(Error::Full { .. }))))
            .run();
    });
}
