//! Call sites that change while a carrier goes through them.

use crate::harness::check;

/// The carrier may take the old call after it has answered, and the edge is gone by the time of the sweep.
#[test]
fn patch_against_a_cycle() {
    check(|m| {
        let (f, g) = (m.function(), m.function());
        let caller = m.patchable(f.id());
        caller.function.reaches(&f);
        f.retire();
        m.race()
            .carrier(|c| {
                c.enter(caller.target(&m.cache));
                caller.point_at(&m.cache, &g);
                c.safepoint();
                c.return_from_all();
            })
            .thread(|| m.reclaim())
            .run();
    });
}

/// The site has no edge to the entry's body.
#[test]
fn relinking_against_a_call() {
    check(|m| {
        let f = m.function();
        let caller = m.patchable(&*f);
        m.race().carrier(|c| c.enter(caller.target(&m.cache))).thread(|| m.unload(&f)).run();
    });
}
