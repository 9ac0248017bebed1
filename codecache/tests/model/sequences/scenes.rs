//! Short sequences that a search comes to only now and then, so that no change of seed can lose them.

use super::script::{Aim, Call, Change, Move, NewBody, Nth, Op, Scan, Setup, Visits, Way, Which};
use super::world::World;
use super::{Event, apart, player};
use codecache::{Reclaimer, Walker};
use std::time::Duration;

const PLAIN: Setup = Setup {
    is_small: false,
    has_threshold: false,
    evicts_parked: false,
    checks_anchors: false,
    interrupts: true,
    poll_interval: Duration::from_millis(300),
    is_debuggable: false,
    is_crowded: false,
    unwinds: false,
    allocates: false,
};

const SCAN: Scan = Scan {
    collector: 0,
    with_cycle: false,
    is_conservative: false,
    all: false,
    stop: false,
    visits: Visits::Once,
    again: None,
};

const SCAN_WITH_CYCLE: Op = Op::Change(Change::Scan(Scan { with_cycle: true, ..SCAN }));
const RECLAIM: Op = Op::Change(Change::Reclaim);
const INVALIDATE: Op = Op::Change(Change::InvalidateEntry(0));
const AWAIT: Op = Op::Change(Change::AwaitInvalidations);
const SPAWN: Op = Op::Move(Move::Spawn);
const PARK: Op = Op::Move(Move::Park);
const HOST: Aim = Aim::Host(0);

fn agrees_in(reclaimer: Reclaimer, setup: Setup, script: &[Op], expected: &[Event]) {
    testkit::in_own_process(|| {
        let play = || player::play(World::new(reclaimer, Walker::Precise, setup), script.to_vec());
        let seen = apart(play).unwrap_or_else(|failure| panic!("{failure}"));
        assert!(expected.iter().all(|it| seen.contains(it)), "only these have happened: {seen:?}");
    });
}

fn agrees(script: &[Op], expected: &[Event]) {
    agrees_in(Reclaimer::Concurrent, PLAIN, script, expected);
}

fn body(entry: usize, [first, second]: [Aim; 2]) -> NewBody {
    NewBody {
        entry: Some(entry),
        padding: 0,
        is_elaborate: false,
        lands: true,
        landing_replaces_frame: false,
        links: [first, second, HOST, HOST],
    }
}

fn publish(bodies: &[NewBody]) -> Op {
    Op::Change(Change::Publish(bodies.to_vec()))
}

fn define(entry: usize) -> Op {
    publish(&[body(entry, [HOST; 2])])
}

fn enter(can_divert: bool) -> Op {
    let (way, doors) = (Way::Call(0), Vec::new());
    Op::Move(Move::Enter(Call {
        way,
        doors,
        is_listed: true,
        can_divert,
        reclaims_on_landing: false,
    }))
}

fn resume(nth: usize) -> Op {
    Op::Move(Move::Resume(Nth(nth)))
}

fn to_a_new_thread(polls: bool) -> Op {
    Op::Move(Move::Switch { to: None, polls })
}

fn fallback(host: usize) -> Op {
    Op::Change(Change::SetFallback { entry: 1, host })
}

#[test]
fn body_stays_while_one_of_two_sites_still_leads_to_it() {
    let caller = publish(&[body(0, [Aim::Body(Nth(1)), Aim::Same])]);
    let point = Op::Change(Change::Point { body: Which::Any(Nth(1)), site: 0, aim: HOST });
    agrees(&[define(1), caller, define(1), point, RECLAIM], &[Event::KeptByCaller]);
}

#[test]
fn site_that_is_published_with_its_entrys_body_follows_that_entry_afterwards() {
    let both = publish(&[body(0, [Aim::Entry(1), HOST]), body(1, [HOST; 2])]);
    agrees(&[both, define(1), RECLAIM], &[]);
}

#[test]
fn site_follows_a_new_fallback() {
    agrees(&[fallback(0), publish(&[body(0, [Aim::Entry(1), HOST])]), fallback(1)], &[]);
}

#[test]
fn cold_entry_that_is_dropped_leads_its_callers_to_its_last_body() {
    let large = |entry| publish(&[NewBody { padding: 400, ..body(entry, [HOST; 2]) }]);
    let [first, second] = [1, 2].map(|entry| Op::Change(Change::SetEvictable(entry, true)));
    let (caller, drop) =
        (publish(&[body(0, [Aim::Entry(1), HOST])]), Op::Change(Change::DropEntry(1)));
    let script = [fallback(0), first, second, large(1), caller, large(2), drop];
    agrees_in(Reclaimer::Concurrent, Setup { is_small: true, ..PLAIN }, &script, &[Event::Cooled]);
}

#[test]
fn frame_that_cannot_be_diverted_keeps_its_body_beside_an_equal_one_that_can() {
    let script = [
        define(0),
        SPAWN,
        enter(true),
        PARK,
        SPAWN,
        enter(false),
        PARK,
        RECLAIM,
        INVALIDATE,
        RECLAIM,
    ];
    agrees(&script, &[Event::KeptByFrame, Event::Landed]);
}

#[test]
fn invalidation_reaches_a_frame_that_is_older_than_another_threads_fiber() {
    agrees(
        &[define(0), enter(true), SPAWN, to_a_new_thread(false), INVALIDATE, AWAIT],
        &[Event::Landed],
    );
}

#[test]
fn awaiting_invalidations_waits_for_a_late_thread_that_a_cycle_would_interrupt() {
    agrees(&[define(0), enter(true), to_a_new_thread(true), INVALIDATE, AWAIT], &[Event::Landed]);
}

#[test]
fn stopping_cycle_in_a_scan_reads_the_stacks_that_have_not_run() {
    let script = [define(0), SPAWN, enter(true), PARK, define(0), SCAN_WITH_CYCLE, SCAN_WITH_CYCLE];
    agrees_in(Reclaimer::StopTheWorld, PLAIN, &script, &[Event::KeptByFrame]);
}

#[test]
fn scan_with_a_cycle_gives_the_backlogs_of_both() {
    let rival = Op::Change(Change::Scan(Scan { collector: 1, ..SCAN }));
    let backlogs = [resume(0), PARK, RECLAIM, resume(1), PARK, rival];
    agrees(
        &[&[SPAWN, PARK, SPAWN, PARK, SCAN_WITH_CYCLE][..], &backlogs, &[SCAN_WITH_CYCLE]].concat(),
        &[],
    );
}

#[test]
fn second_visit_gets_the_running_stacks_that_a_panic_has_left() {
    agrees(&[SPAWN, Op::Change(Change::Scan(Scan { visits: Visits::PanicAt(0), ..SCAN }))], &[]);
}

#[test]
#[cfg(unix)]
fn child_inherits_a_cache_whose_slices_have_left_a_walk_open() {
    agrees(&[to_a_new_thread(true), Op::Change(Change::Advance), Op::Move(Move::Fork(0))], &[]);
}

#[test]
#[cfg(unix)]
fn child_frees_the_code_of_a_fiber_that_a_lost_thread_was_running() {
    let parked = [define(0), SPAWN, enter(true), PARK, RECLAIM];
    let lost = [resume(0), to_a_new_thread(false), define(0), Op::Move(Move::Fork(0))];
    agrees(&[&parked[..], &lost].concat(), &[]);
}
