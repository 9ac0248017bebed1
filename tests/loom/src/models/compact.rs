//! Compact stacks: real fibers that share one home, copied out and back under the walker.

use crate::harness::{Guest, Model, check, with_frame};
use codecache::CodeAddr;
use continuations::model::{House, Lodger, Turn};
use stackwalk::sync::Mutex;
use std::cell::Cell;

thread_local!(static CALLEE: Cell<CodeAddr> = const { Cell::new(CodeAddr(0)) });

/// Parks once inside the body at `CALLEE`. Every lodger's anchor lies at the same home address, so a
/// walker that read the wrong place would find the other's body.
fn park_in_callee(park: fn()) {
    with_frame(CALLEE.get(), park);
}

/// Gives `lodger` a turn in the home, which nobody else holds.
fn turn(house: &House, guest: &Guest<'_>, lodger: &mut Lodger) -> Turn {
    // SAFETY: nothing points into a lodger's stack, and the models run each one to its end.
    unsafe { house.run(guest.carrier(), lodger, None) }
}

/// Two lodgers, each parked in a body of its own: the first copied out, the second at home.
fn two_parked(m: &Model, house: &House, bodies: [CodeAddr; 2]) -> [Lodger; 2] {
    bodies.map(|body| {
        CALLEE.set(body);
        let mut lodger = Lodger::new(body.0, park_in_callee);
        m.attach(|c| assert!(matches!(turn(house, c, &mut lodger), Turn::Parked(None))));
        lodger
    })
}

fn finish(house: &House, guest: &Guest<'_>, lodger: &mut Lodger) {
    assert!(matches!(turn(house, guest, lodger), Turn::Finished(None)));
}

/// The resident, in `g`, is copied out and its home overwritten. The other is copied in, and its
/// copy freed. Neither has a summary, so the walker reads both.
#[test]
fn copy_against_the_walker() {
    check(|m| {
        let (f, g) = (m.function(), m.function());
        let house = House::new(m.cache.registry(), 1);
        let [mut away, mut resident] = two_parked(m, &house, [f.address(), g.address()]);
        f.retire();
        g.retire();
        m.race()
            .carrier(|c| {
                finish(&house, c, &mut away);
            })
            .thread(|| m.reclaim())
            .run();
        m.attach(|c| finish(&house, c, &mut resident));
    });
}

/// Whoever finds the home taken queues its lodger and goes on; the holder then runs that one too.
#[test]
fn two_carriers_share_a_home() {
    check(|m| {
        let (f, g) = (m.function(), m.function());
        let house = House::new(m.cache.registry(), 1);
        let lodgers = two_parked(m, &house, [f.address(), g.address()]).map(Mutex::new);
        f.retire();
        let finished = Cell::new(0);
        let serve = |guest: &Guest<'_>, mut index: usize| {
            let mut key = None;
            loop {
                // SAFETY: as in `turn`, and a queued lodger runs next with its handover.
                let turn = unsafe { house.run(guest.carrier(), &mut lodgers[index].lock(), key) };
                let Turn::Finished(next) = turn else { break };
                finished.update(|count| count + 1);
                let Some(next) = next else { break };
                (index, key) = (1 - index, Some(next));
            }
        };
        m.race()
            .busy_carrier(|c| serve(c, 0))
            .busy_carrier(|c| {
                serve(c, 1);
                m.reclaim();
            })
            .run();
        assert_eq!(finished.get(), 2, "a queued lodger was forgotten");
    });
}
