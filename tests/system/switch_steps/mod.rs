//! Halts a carrier at every step of a mount and an unmount, and walks or reclaims there.
//!
//! A walk has two moments that matter: when it opens, and when it passes over the parked stacks.
//! Every pair of halts is tried for the two, and channels, not timing, decide the order.
//!
//! Each pair is tried with each walker. Each stack must be visited once, a dead body must go, and every body with a frame
//! must stay. An interrupt and a `fork` are also tried at each halt.

mod fork;
mod scene;

use std::cell::Cell;
use std::collections::{BTreeSet, HashSet};
use std::ops::ControlFlow;
use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

use codecache::{BodyId, CodeCache, Config, Reclaimer, Slice};
use stackwalk::planted::Step;
use stackwalk::signal::Signal;
use stackwalk::{Error, Frame, Interrupts, StackId, StackInfo, StackState, WalkOptions, Walker};

use scene::{Function, Halt, Scene, Switch, compile};

const WALKERS: [Walker; 2] = [Walker::Precise, Walker::Conservative];
const SWITCHES: [Switch; 4] = [
    Switch { clean: false, ends: false },
    Switch { clean: true, ends: false },
    Switch { clean: false, ends: true },
    Switch { clean: true, ends: true },
];
/// Every [`Step`], with `Before` and `Inside`.
const HALTS: usize = Step::UnmountUnlinked as usize + 3;
const INNER: usize = 3;

fn cache(reclaimer: Reclaimer, walker: Walker) -> CodeCache {
    CodeCache::new(config(reclaimer, walker)).unwrap()
}

fn config(reclaimer: Reclaimer, walker: Walker) -> Config {
    let mut config = Config::default();
    (config.capacity, config.reclaimer, config.walker) = (1 << 12, reclaimer, walker);
    config.deadline = Duration::from_secs(240);
    // A halted carrier is late on purpose.
    config.interrupts = None;
    config
}

/// What an inspection found, and the truth to hold it against.
struct Trial<T> {
    found: T,
    stacks: [StackId; 4],
    bodies: [BodyId; 4],
    switch: Switch,
    /// For messages.
    schedule: String,
}

/// At each halt in turn, with the four bodies retired, calls `begin` and then starts `inspect` on a
/// thread. One of the two opens a walk. `inspect` calls its argument before that walk passes over
/// `inner`, and is held there until each later halt in turn.
fn at_every_pair_of_halts<T: Send>(
    cache: &CodeCache,
    begin: impl Fn(),
    inspect: impl Fn(&dyn Fn()) -> T + Sync,
    mut judge: impl FnMut(&Trial<T>),
) {
    let mut reached = BTreeSet::new();
    let pairs = (0..HALTS).flat_map(|open| (open..=HALTS).map(move |pass| (open, pass)));
    for (switch, (open, pass)) in pairs.flat_map(|pair| SWITCHES.map(|switch| (switch, pair))) {
        let functions: [Function; 4] = std::array::from_fn(|_| compile(cache));
        thread::scope(|scope| {
            let scene = Scene::start(scope, cache, &functions, switch);
            let bodies = functions.each_ref().map(|function| function.retire().unwrap());
            let (gate, held) = channel::<()>();
            let (mut gate, mut held, mut walker, mut found) = (Some(gate), Some(held), None, None);
            let mut halts = Vec::new();
            while let Some(halt) = scene.next_halt() {
                if halts.len() == open {
                    begin();
                    let (held, inspect) = (held.take().unwrap(), &inspect);
                    walker = Some(scope.spawn(move || inspect(&|| _ = held.recv())));
                    while !scene.is_asked() {
                        thread::sleep(Duration::from_micros(20));
                    }
                }
                if halts.len() >= pass && !scene.is_asked() {
                    gate = None;
                    // At these two the walker has to wait for the carrier's claim.
                    if !matches!(halt, Halt::At(Step::MountClaimed | Step::MountBarrierPassed)) {
                        found = found.or(walker.take().map(|walker| walker.join().unwrap()));
                    }
                }
                if halts.len() >= open {
                    reached.insert(halt);
                }
                halts.push(halt);
                scene.go_on();
            }
            drop(gate);
            // With no walk open a mount has fewer steps, so the last halts may not have come.
            if let Some(found) = found.or(walker.map(|walker| walker.join().unwrap())) {
                let (open, pass) = (halts[open], halts.get(pass));
                let schedule = format!("{switch:?}, opened at {open:?}, passed from {pass:?}");
                judge(&Trial { found, stacks: scene.stacks, bodies, switch, schedule });
            }
        });
        cache.reclaim().unwrap();
        assert_eq!(cache.stats().used_bytes, 0, "every frame has returned");
    }
    assert_eq!(reached.len(), HALTS, "only these were reached: {reached:?}");
}

/// Each visit, with the body of each frame.
type Visits = Vec<(StackInfo, Vec<BodyId>)>;

fn walk(cache: &CodeCache, options: &WalkOptions, hold: &dyn Fn()) -> Result<Visits, Error> {
    let mut visits = Vec::new();
    let body = |frame: &Frame| Some(cache.lookup(frame.code()?)?.body);
    cache.registry().walk_all_stack_frames(options, |&stack, frames| {
        hold();
        visits.push((stack, frames.iter().filter_map(body).collect()));
        ControlFlow::Continue(())
    })?;
    Ok(visits)
}

fn assert_each_frame_seen_once(trial: &Trial<Visits>, walker: Walker) {
    let Trial { found, schedule, .. } = trial;
    assert!(found.iter().all(|(stack, _)| trial.stacks.contains(&stack.id)), "{schedule}");
    for (index, (&id, body)) in trial.stacks.iter().zip(trial.bodies).enumerate() {
        let visits = Vec::from_iter(found.iter().filter(|(stack, _)| stack.id == id));
        let may_be_gone = index == INNER && trial.switch.ends;
        let as_expected = match (visits.as_slice(), walker) {
            ([], _) => may_be_gone,
            ([(_, bodies)], Walker::Precise) => *bodies == [body],
            ([(_, bodies)], Walker::Conservative) => bodies.contains(&body),
            _ => false,
        };
        assert!(as_expected, "{body} was not seen once on {id}: {schedule}: {found:?}");
    }
}

#[test]
fn walk_at_any_step_sees_every_live_frame_once() {
    for walker in WALKERS {
        let cache = cache(Reclaimer::Concurrent, walker);
        let mut states = HashSet::new();
        let inspect = |hold: &dyn Fn()| walk(&cache, &cache.walk_options(), hold).unwrap();
        at_every_pair_of_halts(
            &cache,
            || (),
            inspect,
            |trial| {
                assert_each_frame_seen_once(trial, walker);
                let inner = trial.found.iter().filter(|(stack, _)| stack.id == trial.stacks[INNER]);
                states.extend(inner.map(|(stack, _)| stack.state));
            },
        );
        let expected = [StackState::Mounting, StackState::Unmounting, StackState::Parked];
        assert_eq!(states, HashSet::from(expected));
    }
}

/// The carrier then returns through all four bodies, and would trap in one that had been freed.
fn assert_cycle_frees_only_dead_code(
    cache: &CodeCache,
    begin: impl Fn(),
    finish: impl Fn(&dyn Fn()) + Sync,
) {
    let dead = Cell::new(None);
    let begin = || {
        dead.set(compile(cache).retire());
        begin();
    };
    at_every_pair_of_halts(cache, begin, finish, |Trial { bodies, switch, schedule, .. }| {
        assert!(cache.pin(dead.take().unwrap()).is_err(), "dead code was kept: {schedule}");
        let live = &bodies[..if switch.ends { INNER } else { INNER + 1 }];
        assert!(live.iter().all(|&body| cache.pin(body).is_ok()), "live code freed: {schedule}");
    });
}

#[test]
fn cycle_at_any_step_frees_only_dead_code() {
    for walker in WALKERS {
        let cache = cache(Reclaimer::Concurrent, walker);
        let begin = || assert_eq!(cache.advance(Duration::ZERO).unwrap(), Slice::Unfinished);
        assert_cycle_frees_only_dead_code(&cache, begin, |hold| {
            hold();
            assert_ne!(cache.advance(Duration::MAX).unwrap(), Slice::Unfinished);
        });
    }
}

#[test]
fn stopping_the_world_at_any_step_frees_only_dead_code() {
    let cache = cache(Reclaimer::StopTheWorld, Walker::Precise);
    assert_cycle_frees_only_dead_code(&cache, || (), |_| _ = cache.reclaim().unwrap());
}

/// Inside a switch the chain and the stack pointer disagree, so a copy would miss frames (rule 10).
#[test]
fn interrupt_is_declined_at_every_step_and_served_between_them() {
    let cache = cache(Reclaimer::Concurrent, Walker::Precise);
    let mut patient = cache.walk_options();
    patient.interrupts.insert(Interrupts::new(Signal::for_interrupts().unwrap())).patience =
        Duration::ZERO;
    let mut brief = patient.clone();
    brief.deadline = Duration::from_millis(20);

    let (functions, switch) = (std::array::from_fn(|_| compile(&cache)), SWITCHES[0]);
    thread::scope(|scope| {
        let scene = Scene::start(scope, &cache, &functions, switch);
        let bodies = functions.each_ref().map(|function| function.body().unwrap());
        while let Some(halt) = scene.next_halt() {
            let schedule = format!("interrupted at {halt:?}");
            if matches!(halt, Halt::At(step) if step != Step::UnmountUnlinked) {
                let walked = walk(&cache, &brief, &|| ());
                assert!(matches!(walked, Err(Error::Unreachable { .. })), "{schedule}: {walked:?}");
            } else {
                let found = walk(&cache, &patient, &|| ()).unwrap();
                let trial = Trial { found, stacks: scene.stacks, bodies, switch, schedule };
                assert_each_frame_seen_once(&trial, Walker::Conservative);
            }
            scene.go_on();
        }
    });
}
