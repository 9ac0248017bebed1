//! Random sequences of the cache's operations, run against a plain reference. The soak runs more of them.
//!
//! On Linux each sequence is played in a child process, so a crash or a hang shrinks to a short sequence too. A test also
//! fails if none of its sequences has come to an event that it is meant to cover, such as an eviction.
//!
//! That a body has gone on time is checked only when every stack is read precisely. Otherwise a stale word may keep it, so
//! the test checks that the cache is empty in the end. The sequences leave out Cranelift, observers, landings in machine
//! code and compact stacks, which have tests of their own.

#![cfg(not(loom))]

mod code;
mod sequences;

use codecache::{Reclaimer, Walker};
use sequences::{Event, search};

/// Fails unless each sequence agrees with the reference, and each of `expected` has happened in one.
fn agrees(reclaimer: Reclaimer, walker: Walker, cases: u32, expected: &[&[Event]]) {
    testkit::in_own_process(|| {
        let seen =
            search(reclaimer, walker, 0, cases).unwrap_or_else(|failure| panic!("{failure}"));
        let missing = Vec::from_iter(expected.concat().into_iter().filter(|it| !seen.contains(it)));
        assert_eq!(missing, [], "no sequence has come to these");
    });
}

const RECLAIMING: &[Event] = &[
    Event::Freed,
    Event::KeptByFrame,
    Event::KeptByCaller,
    Event::KeptForOutsider,
    Event::Cooled,
    Event::Evicted,
    Event::RangeKept,
    Event::RangeReleased,
];

const PRECISE: &[Event] = &[Event::Landed, Event::Evacuated, Event::RootMoved, Event::StackSkipped];

#[test]
fn concurrent_precise_cache_agrees_with_the_reference() {
    agrees(Reclaimer::Concurrent, Walker::Precise, 192, &[RECLAIMING, PRECISE]);
}

#[test]
fn concurrent_conservative_cache_agrees_with_the_reference() {
    agrees(Reclaimer::Concurrent, Walker::Conservative, 48, &[RECLAIMING]);
}

#[test]
fn concurrent_bracketed_cache_agrees_with_the_reference() {
    agrees(Reclaimer::Concurrent, Walker::Bracketed, 32, &[RECLAIMING]);
}

#[test]
fn stopping_precise_cache_agrees_with_the_reference() {
    agrees(Reclaimer::StopTheWorld, Walker::Precise, 64, &[RECLAIMING, PRECISE]);
}

#[test]
fn stopping_conservative_cache_agrees_with_the_reference() {
    agrees(Reclaimer::StopTheWorld, Walker::Conservative, 32, &[RECLAIMING]);
}

#[test]
fn stopping_bracketed_cache_agrees_with_the_reference() {
    agrees(Reclaimer::StopTheWorld, Walker::Bracketed, 32, &[RECLAIMING]);
}

#[test]
fn cache_that_never_frees_agrees_with_the_reference() {
    agrees(Reclaimer::Off, Walker::Precise, 16, &[&[Event::Landed, Event::RootMoved]]);
}
