//! Calls that ask nothing, against a cycle.

use crate::harness::check;
use loom::thread::yield_now;
use stackwalk::sync::{ON_FOREIGN_FIBERS, end_thread};

#[test]
fn call_against_a_retirement() {
    check(|m| {
        let f = m.function();
        m.race().thread(|| f.invoke(yield_now)).thread(|| m.unload(&f)).run();
    });
}

/// The second call has the record and the address of the first.
#[test]
fn two_calls_in_a_row() {
    check(|m| {
        let f = m.function();
        m.race().thread(|| (0..2).for_each(|_| f.invoke(yield_now))).thread(|| m.unload(&f)).run();
    });
}

/// The model's thread goes on after its exit, as the fiber would on another.
#[test]
fn fiber_outlives_the_thread_that_began_its_call() {
    ON_FOREIGN_FIBERS.set(true);
    check(|m| {
        let f = m.function();
        let exit = || {
            end_thread();
            yield_now();
        };
        m.race().thread(|| f.invoke(exit)).thread(|| m.unload(&f)).run();
    });
}

#[test]
fn call_is_ended_after_its_thread_has_exited() {
    check(|m| {
        let f = m.function();
        m.race().thread(|| f.invoke_and_then(yield_now, end_thread)).thread(|| m.unload(&f)).run();
    });
}

#[test]
fn call_goes_on_through_a_cell() {
    check(|m| {
        let (callee, caller) = (m.function(), m.function());
        let cell = callee.cell();
        m.race()
            .thread(|| caller.invoke(|| m.run_body(cell.load(), yield_now)))
            .thread(|| {
                m.unload(&callee);
                m.reclaim();
            })
            .run();
    });
}
