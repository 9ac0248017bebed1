//! Calls that ask nothing, against a cycle.

use crate::harness::check;
use loom::thread::yield_now;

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
