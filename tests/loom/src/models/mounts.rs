//! Continuations that mount, unmount, move and end while a cycle runs.

use crate::harness::check;
use codecache::Slice;
use stackwalk::sync::Mutex;
use std::time::Duration;

#[test]
fn first_mount() {
    check(|m| {
        let (f, mut task) = (m.function(), m.task());
        // The first use of a cell takes a lock, which would order the mount before the cycle.
        f.cell();
        m.race().carrier(|c| c.resume(&mut task, |c| c.call(&f))).thread(|| m.unload(&f)).run();
    });
}

#[test]
fn last_unmount() {
    check(|m| {
        let f = m.function();
        let mut task = m.task_in(&f);
        f.retire();
        m.race().carrier(|c| c.finish(&mut task)).thread(|| m.reclaim()).run();
    });
}

#[test]
fn last_unmount_of_a_clean_continuation() {
    check(|m| {
        let f = m.function();
        let mut task = m.task_in(&f);
        m.unload(&f);
        m.race().carrier(|c| c.finish(&mut task)).thread(|| m.reclaim()).run();
    });
}

#[test]
fn remount_of_a_clean_continuation() {
    check(|m| {
        let (f, g) = (m.function(), m.function());
        let mut task = m.task_in(&g);
        m.unload(&g);
        m.race().carrier(|c| c.resume(&mut task, |c| c.call(&f))).thread(|| m.unload(&f)).run();
    });
}

/// The carrier may answer first, and then mount a stack that the walker has yet to reach.
#[test]
fn mount_barrier() {
    check(|m| {
        let f = m.function();
        let mut task = m.task_in(&f);
        f.retire();
        m.race()
            .carrier(|c| c.resume(&mut task, |c| c.return_from_all()))
            .thread(|| m.reclaim())
            .run();
    });
}

/// The task may go from a carrier that has answered to one that has not, or the other way. The second
/// carrier takes its turn between two slices of the cycle, which spares the search a third thread.
#[test]
fn migration() {
    check(|m| {
        let (f, task) = (m.function(), Mutex::new(m.task()));
        m.race()
            .carrier(|c| c.resume(&mut task.lock(), |c| c.call(&f)))
            .busy_carrier(|c| {
                f.retire();
                assert_eq!(m.cache.advance(Duration::ZERO).unwrap(), Slice::Unfinished);
                c.resume(&mut task.lock(), |_| ());
                assert_ne!(m.cache.advance(Duration::MAX).unwrap(), Slice::Unfinished);
            })
            .run();
    });
}

#[test]
fn nesting() {
    check(|m| {
        let (f, mut outer, mut inner) = (m.function(), m.task(), m.task());
        m.race()
            .busy_carrier(|c| {
                c.resume(&mut outer, |c| {
                    c.call(&f);
                    c.resume(&mut inner, |_| ());
                });
            })
            .thread(|| m.unload(&f))
            .run();
    });
}

#[test]
fn frame_older_than_a_continuation() {
    check(|m| {
        let (f, mut task) = (m.function(), m.task());
        m.race()
            .carrier(|c| {
                c.call(&f);
                c.resume(&mut task, |_| ());
            })
            .thread(|| m.unload(&f))
            .run();
    });
}

/// Its owner is no carrier, so no handshake orders the drop against the walk.
#[test]
fn dropped_continuation() {
    check(|m| {
        let f = m.function();
        let clean = m.task_in(&f);
        m.reclaim();
        let dirty = m.task_in(&f);
        f.retire();
        m.race().thread(|| drop((clean, dirty))).thread(|| m.reclaim()).run();
    });
}

/// The slot's summary goes with its old tenant, and its stamp must not hide the new one.
#[test]
fn slot_reuse() {
    check(|m| {
        let (f, g) = (m.function(), m.function());
        let old = m.task_in(&g);
        m.unload(&g);
        let mut new = None;
        m.race()
            .carrier(|c| {
                let slot = old.id().slot();
                drop(old);
                let task = new.insert(m.task());
                assert_eq!(task.id().slot(), slot);
                c.resume(task, |c| c.call(&f));
            })
            .thread(|| m.unload(&f))
            .run();
    });
}

/// As a pool does it: the handle is kept, and only the generation changes.
#[test]
fn stack_reuse() {
    check(|m| {
        let (f, g) = (m.function(), m.function());
        let mut task = m.task_in(&g);
        m.unload(&g);
        m.race()
            .carrier(|c| {
                c.finish(&mut task);
                c.resume(&mut task, |c| c.call(&f));
            })
            .thread(|| m.unload(&f))
            .run();
    });
}
