//! Carriers that block, wake, join and exit while a cycle runs, under both reclaimers.

use crate::harness::{Model, check, check_with};
use codecache::{Config, Reclaimer};

fn stop_the_world(config: &mut Config) {
    config.reclaimer = Reclaimer::StopTheWorld;
}

/// Makes a module with one test of `$model` for each reclaimer.
macro_rules! under_both_reclaimers {
    ($($model:ident),*) => {$(
        mod $model {
            #[test]
            fn concurrent() {
                super::check(super::$model);
            }

            #[test]
            fn stop_the_world() {
                super::check_with(super::stop_the_world, super::$model);
            }
        }
    )*};
}

under_both_reclaimers!(blocks_and_wakes, blocks_while_mounted, joins, exits, mounts_twice);

fn blocks_and_wakes(m: &Model) {
    let f = m.function();
    m.race()
        .carrier(|c| {
            c.call(&f);
            c.block();
            c.return_from_all();
            c.call(&f);
        })
        .thread(|| m.unload(&f))
        .run();
}

fn blocks_while_mounted(m: &Model) {
    let f = m.function();
    let mut task = m.task_in(&f);
    f.retire();
    m.race()
        .carrier(|c| {
            c.resume(&mut task, |c| {
                c.block();
                c.return_from_all();
            });
        })
        .thread(|| m.reclaim())
        .run();
}

/// A newcomer owes no handshake, but must know of the barrier.
fn joins(m: &Model) {
    let f = m.function();
    let mut task = m.task_in(&f);
    f.retire();
    m.race().thread(|| m.attach(|c| c.finish(&mut task))).thread(|| m.reclaim()).run();
}

/// What it did must reach the walker, though it is gone by the time it would have been asked.
fn exits(m: &Model) {
    let (f, mut task) = (m.function(), m.task());
    m.race()
        .thread(|| m.attach(|c| c.resume(&mut task, |c| c.call(&f))))
        .thread(|| m.unload(&f))
        .run();
}

fn mounts_twice(m: &Model) {
    let (f, mut task) = (m.function(), m.task());
    m.race()
        .carrier(|c| {
            c.resume(&mut task, |c| c.call(&f));
            c.finish(&mut task);
        })
        .thread(|| m.unload(&f))
        .run();
}

/// The second stop waits for the carrier to wake from the first, and must not wait for ever.
#[test]
fn two_stops_in_a_row() {
    check_with(stop_the_world, |m| {
        let f = m.function();
        m.race()
            .carrier(|c| c.call(&f))
            .thread(|| {
                m.reclaim();
                m.unload(&f);
            })
            .run();
    });
}
