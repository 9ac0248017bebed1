//! Memory that is handed over after the stacks that point into it have been walked (rule 28).

use crate::harness::{Model, Task, check};
use codecache::CodeAddr;

/// A range that the cache does not know yet, and a continuation that is parked with a pointer to it.
fn parked_with_a_pointer(m: &Model) -> (CodeAddr, Task) {
    let (memory, mut task) = (m.foreign_memory(), m.task());
    m.attach(|c| c.resume(&mut task, |c| c.enter(memory)));
    (memory, task)
}

/// No walk has looked for pointers yet, so the clean stack has to be read again: by the walk, or at the barrier.
#[test]
fn first_range_against_a_mount() {
    check(|m| {
        let (memory, mut task) = parked_with_a_pointer(m);
        m.reclaim();
        m.free_later(memory);
        m.race()
            .carrier(|c| c.resume(&mut task, |c| c.return_from_all()))
            .thread(|| m.reclaim())
            .run();
    });
}

/// The clean stack is not read again.
#[test]
fn later_range_against_a_mount() {
    check(|m| {
        let (memory, mut task) = parked_with_a_pointer(m);
        m.free_later(m.foreign_memory());
        m.reclaim();
        m.race()
            .thread(|| {
                m.free_later(memory);
                m.reclaim();
            })
            .carrier(|c| c.resume(&mut task, |c| c.return_from_all()))
            .run();
    });
}

/// The cycle may have chosen what to look for before there was any range, and mark afterwards.
#[test]
fn first_range_against_a_cycle() {
    check(|m| {
        let (memory, task) = parked_with_a_pointer(m);
        m.race()
            .thread(|| (0..2).for_each(|_| m.reclaim()))
            .thread(|| {
                m.free_later(memory);
                // Only so that a cycle can run here.
                let _ = m.cache.stats();
                drop(task);
            })
            .run();
    });
}
