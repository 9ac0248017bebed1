//! Compact stacks: real fibers that share one home, copied out and back under the walker.

use crate::harness::{Guest, Model, check, with_frame};
use codecache::CodeAddr;
use continuations::model::{CompactStacks, CompactTask, Turn};
use stackwalk::sync::Mutex;
use std::cell::Cell;

thread_local!(static CALLEE: Cell<CodeAddr> = const { Cell::new(CodeAddr(0)) });

/// Parks once inside the body at `CALLEE`. Every task's anchor lies at the same home address, so a
/// walker that read the wrong place would find the other's body.
fn park_in_callee(park: fn()) {
    with_frame(CALLEE.get(), park);
}

/// Gives `task` a turn in the home, which nobody else holds.
fn turn(stacks: &CompactStacks, guest: &Guest<'_>, task: &mut CompactTask) -> Turn {
    // SAFETY: nothing points into a task's stack, and the models run each one to its end.
    unsafe { stacks.run(guest.carrier(), task, None) }
}

/// Two tasks, each parked in a body of its own: the first copied out, the second at home.
fn two_parked(m: &Model, stacks: &CompactStacks, bodies: [CodeAddr; 2]) -> [CompactTask; 2] {
    bodies.map(|body| {
        CALLEE.set(body);
        let mut task = CompactTask::new(body.0, park_in_callee);
        m.attach(|c| assert!(matches!(turn(stacks, c, &mut task), Turn::Parked(None))));
        task
    })
}

fn finish(stacks: &CompactStacks, guest: &Guest<'_>, task: &mut CompactTask) {
    assert!(matches!(turn(stacks, guest, task), Turn::Finished(None)));
}

/// The resident, in `g`, is copied out and its home overwritten. The other is copied in, and its
/// copy freed. Neither has a summary, so the walker reads both.
#[test]
fn copy_against_the_walker() {
    check(|m| {
        let (f, g) = (m.function(), m.function());
        let stacks = CompactStacks::new(m.cache.registry(), 1);
        let [mut away, mut resident] = two_parked(m, &stacks, [f.address(), g.address()]);
        f.retire();
        g.retire();
        m.race()
            .carrier(|c| {
                finish(&stacks, c, &mut away);
            })
            .thread(|| m.reclaim())
            .run();
        m.attach(|c| finish(&stacks, c, &mut resident));
    });
}

/// Each stack is diverted wherever its bytes are at that moment: at home, or in its copy.
#[test]
fn copy_against_evacuation() {
    check(|m| {
        let (g, f) = (m.function_with_landing(), m.function_with_landing());
        let stacks = CompactStacks::new(m.cache.registry(), 1);
        let [mut away, mut resident] = two_parked(m, &stacks, [f.address(), g.address()]);
        m.invalidate(&g);
        m.race()
            .busy_carrier(|c| finish(&stacks, c, &mut away))
            .thread(|| {
                m.invalidate(&f);
                m.reclaim();
            })
            .run();
        m.attach(|c| finish(&stacks, c, &mut resident));
    });
}

/// Whoever finds the home taken queues its task and goes on; the holder then runs that one too.
#[test]
fn two_carriers_share_a_home() {
    check(|m| {
        let (f, g) = (m.function(), m.function());
        let stacks = CompactStacks::new(m.cache.registry(), 1);
        let tasks = two_parked(m, &stacks, [f.address(), g.address()]).map(Mutex::new);
        f.retire();
        let finished = Cell::new(0);
        let serve = |guest: &Guest<'_>, mut index: usize| {
            let mut handover = None;
            loop {
                // SAFETY: as in `turn`, and a queued task runs next with its handover.
                let turn =
                    unsafe { stacks.run(guest.carrier(), &mut tasks[index].lock(), handover) };
                let Turn::Finished(next) = turn else { break };
                finished.update(|count| count + 1);
                let Some(next) = next else { break };
                (index, handover) = (1 - index, Some(next));
            }
        };
        m.race()
            .busy_carrier(|c| serve(c, 0))
            .busy_carrier(|c| {
                serve(c, 1);
                m.reclaim();
            })
            .run();
        assert_eq!(finished.get(), 2, "a queued task was forgotten");
    });
}
