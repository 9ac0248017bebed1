//! Plays a sequence. Each operation runs wherever the last has led: inside a call, on a fiber, on another thread or in a
//! forked child. One thread plays at a time, so a sequence goes the same way whenever it is played.

use super::Event;
use super::calls::{call_leaf, pointing_into};
use super::outsider::Outsider;
use super::reference::{Level, Link, Place};
use super::script::{Call, Change, Move, Nth, Op};
use super::world::World;
use codecache::stackwalk::blocking;
use codecache::{Carrier, with_roots};
use std::collections::{BTreeSet, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use testkit::Green;

const MOST_LEVELS: usize = 4;
const MOST_FIBERS: usize = 6;
const MOST_THREADS: usize = 3;
const CROWD: usize = 9;

/// As a turn, it is that of the thread which has begun the sequence, and waits for its end.
const FINISHED: usize = 0;

struct Player {
    /// No guard of it is kept across a move.
    world: Mutex<World>,
    script: Mutex<VecDeque<Op>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    turn: Mutex<Option<usize>>,
    turn_has_changed: Condvar,
}

/// Panics at the first difference from the reference.
pub(super) fn play(world: World, script: Vec<Op>) -> BTreeSet<Event> {
    let crowd = Vec::from_iter((0..CROWD).filter(|_| world.setup.is_crowded).map(|_| {
        let cache = world.cache.clone();
        Outsider::thread(move |wait| cache.attach(|_| blocking(wait)).unwrap())
    }));
    let (threads, turn, turn_has_changed) = Default::default();
    let (world, script) = (Mutex::new(world), Mutex::new(script.into()));
    // Not on this stack, which a forked child loses.
    let player = Box::new(Player { world, script, threads, turn, turn_has_changed });
    // SAFETY: every thread is joined below, and every fiber has ended by then.
    let shared: &'static Player = unsafe { &*std::ptr::from_ref(&*player) };
    shared.give_turn(shared.start_thread());
    shared.await_turn(FINISHED);
    crowd.into_iter().for_each(Outsider::dismiss);
    player.threads.lock().unwrap().drain(..).for_each(|thread| thread.join().unwrap());
    let mut world = player.world();
    world.check_nothing_is_left(true);
    std::mem::take(&mut world.seen)
}

fn carrier() -> Carrier {
    Carrier::current().unwrap()
}

impl Player {
    fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap()
    }

    /// Once the script has run out, these end every call, fiber and thread.
    fn next(&self) -> Option<Op> {
        let (next, mut world) = (self.script.lock().unwrap().pop_front(), self.world());
        world.settle();
        next.or_else(|| match () {
            () if !world.outsiders.is_empty() => Some(Op::Change(Change::Dismiss(Nth(0)))),
            () if !is_last(&mut world) => Some(Op::Move(Move::Return)),
            () if !world.parked.is_empty() => Some(Op::Move(Move::Resume(Nth(0)))),
            () => None,
        })
    }

    /// Takes operations until one ends the present level, and says whether that is to be by a panic.
    fn go_on(&'static self, park: &dyn Fn()) -> bool {
        while let Some(op) = self.next() {
            match op {
                Op::Change(change) => self.world().apply(change),
                Op::Move(Move::Return | Move::Throw) if is_last(&mut self.world()) => {}
                Op::Move(Move::Return) => break,
                Op::Move(Move::Throw) => return self.world().setup.unwinds,
                Op::Move(Move::Spawn) => self.spawn(),
                Op::Move(Move::Resume(nth)) => self.resume(nth),
                Op::Move(Move::Park) => self.park(park),
                Op::Move(Move::Switch { to, polls }) => self.switch(to, polls),
                Op::Move(Move::Fork(ops)) => self.fork(ops),
                Op::Move(_) if self.world().reference.top().levels.len() >= MOST_LEVELS => {}
                Op::Move(Move::Enter(call)) => self.enter(&call, park),
                Op::Move(Move::Hold(entry)) => self.hold(entry, park),
                Op::Move(Move::KeepRoot) => self.keep_root(park),
                Op::Move(Move::PointInto { range, place }) => {
                    if self.world().can_point_into(range) {
                        pointing_into(range, place, || self.within(Level::Pointer(range), park));
                    }
                }
                Op::Move(Move::Upcall) => {
                    let cache = self.world().cache.clone();
                    blocking(|| cache.attach(|_| self.within(Level::Upcall, park))).unwrap();
                }
            }
        }
        false
    }

    /// Gives the level back as it is at its end, with what [`go_on`](Self::go_on) has said.
    fn within(&'static self, level: Level, park: &dyn Fn()) -> (Level, bool) {
        let mut world = self.world();
        world.reference.top().levels.push(level);
        // A pin or a caller may have led into a body that has been invalidated.
        world.reference.divert(|_| false);
        drop(world);
        let throws = self.go_on(park);
        (self.world().reference.top().levels.pop().unwrap(), throws)
    }
}

/// Whether a return from here would leave nobody to play.
fn is_last(world: &mut World) -> bool {
    let reference = &mut world.reference;
    reference.top().levels.is_empty() && reference.chain().len() == 1 && reference.chains.len() == 1
}

/// Levels.
impl Player {
    fn enter(&'static self, call: &Call, park: &dyn Fn()) {
        let Some((plan, level)) = self.world().plan(call, false) else { return };
        let mut level = Some(level);
        let inside = || {
            let (ended, throws) = self.within(level.take().unwrap(), park);
            level = Some(ended);
            if throws {
                resume_unwind(Box::new(()));
            }
        };
        let has_thrown = catch_unwind(AssertUnwindSafe(|| plan.call(inside))).is_err();
        let Some(Level::Call { frames, .. }) = level else { unreachable!() };
        self.world().check_endings(&plan.route, &frames, has_thrown);
    }

    fn hold(&'static self, entry: usize, park: &dyn Fn()) {
        let mut world = self.world();
        let entry = world.named_entries[entry];
        let (handle, callee) = (world.borrow(entry), world.load(entry));
        drop(world);
        let body = if let Some(Link::Body(body)) = callee { Some(body) } else { None };
        let reached = call_leaf(|steps| {
            handle.get().hold(carrier(), |held| {
                self.within(Level::Hold { entry, body }, park);
                held.call((steps,));
            })
        });
        assert_eq!(reached, callee.map(|it| self.world().marks_of(it)), "a hold of entry {entry}");
    }

    fn keep_root(&'static self, park: &dyn Fn()) {
        let root = self.world().new_root();
        with_roots(carrier(), [root], |[kept]| {
            let (level, _) = self.within(Level::Root(root), park);
            assert!(
                matches!(level, Level::Root(it) if it == kept.get()),
                "a host has a stale root"
            );
        });
    }
}

/// Fibers.
impl Player {
    fn spawn(&'static self) {
        let mut world = self.world();
        if world.reference.stacks.len() < world.reference.chains.len() + MOST_FIBERS {
            let fiber = Green::new(world.cache.registry(), |park| _ = self.go_on(park));
            let number = world.new_number();
            world.stack_ids.insert(number, fiber.id());
            world.reference.add_stack(number, Place::Parked, Vec::new());
            world.parked.insert(number, fiber);
            drop(world);
            self.resume(Nth(0));
        }
    }

    fn resume(&self, nth: Nth) {
        let mut world = self.world();
        let Some(number) = nth.of(world.parked.keys().copied()) else { return };
        let mut fiber = world.parked.remove(&number).unwrap();
        world.reference.mount(number);
        drop(world);
        let has_ended = fiber.resume();
        let mut world = self.world();
        world.reference.unmount();
        if has_ended {
            world.reference.stacks.remove(&number);
        } else {
            world.parked.insert(number, fiber);
        }
    }

    fn park(&self, park: &dyn Fn()) {
        let is_in_upcall =
            self.world().reference.top().levels.iter().any(|it| matches!(it, Level::Upcall));
        if !is_in_upcall {
            park();
        }
    }
}

/// Threads and processes.
impl Player {
    /// It attaches once it has been given the turn.
    fn start_thread(&'static self) -> usize {
        let (mut world, builder) = (self.world(), thread::Builder::new().stack_size(4 << 20));
        let number = world.new_number();
        world.reference.add_stack(number, Place::On(number), Vec::new());
        world.reference.chains.insert(number, vec![number]);
        self.threads.lock().unwrap().push(builder.spawn(move || self.run_thread(number)).unwrap());
        number
    }

    fn run_thread(&'static self, number: usize) {
        self.await_turn(number);
        let cache = self.world().cache.clone();
        let attached = cache.attach(|carrier| {
            self.world().stack_ids.insert(number, carrier.stack_id());
            self.go_on(&|| ());
            let mut world = self.world();
            if is_last(&mut world) {
                world.drop_every_handle();
                world.settle();
            }
        });
        attached.unwrap();

        let mut world = self.world();
        world.reference.stacks.remove(&number);
        world.reference.chains.remove(&number);
        if world.is_forked {
            world.check_nothing_is_left(false);
            super::end_process(0);
        }
        let next = world.reference.chains.keys().next().copied();
        drop(world);
        self.give_turn(next.unwrap_or(FINISHED));
    }

    fn give_turn(&self, to: usize) {
        self.world().reference.thread = to;
        *self.turn.lock().unwrap() = Some(to);
        self.turn_has_changed.notify_all();
    }

    fn await_turn(&self, own: usize) {
        drop(self.turn_has_changed.wait_while(self.turn.lock().unwrap(), |it| *it != Some(own)));
    }

    fn switch(&'static self, to: Option<Nth>, polls: bool) {
        let world = self.world();
        let (own, threads) = (world.reference.thread, &world.reference.chains);
        let may_start = to.is_none() && threads.len() < MOST_THREADS && !world.is_forked;
        let other = to.unwrap_or(Nth(0)).of(threads.keys().copied().filter(|&it| it != own));
        drop(world);
        let Some(other) = may_start.then(|| self.start_thread()).or(other) else { return };
        if !polls {
            // Blocked first, or a cycle could find this thread running, and interrupt it.
            return blocking(|| {
                self.give_turn(other);
                self.await_turn(own);
            });
        }
        let interval = self.world().setup.poll_interval;
        self.world().polling.insert(own);
        self.give_turn(other);
        let has_turn = || {
            let (turn, changed) = (self.turn.lock().unwrap(), &self.turn_has_changed);
            *changed.wait_timeout_while(turn, interval, |it| *it != Some(own)).unwrap().0
                == Some(own)
        };
        while !has_turn() {
            carrier().safepoint();
        }
        self.world().polling.remove(&own);
    }

    #[cfg(windows)]
    fn fork(&self, _ops: usize) {}

    #[cfg(unix)]
    fn fork(&self, ops: usize) {
        if self.world().is_forked {
            return;
        }
        let child = testkit::fork::fork();
        if child.is_some() {
            return testkit::fork::join(child, || ());
        }
        let (mut script, world) = (self.script.lock().unwrap(), &mut *self.world());
        script.truncate(ops);
        script.push_back(Op::Change(Change::Reclaim));
        world.is_forked = true;
        world.polling.clear();
        world.reference.lose_other_threads();
        let is_lost = |number: &usize, _: &mut _| !world.reference.stacks.contains_key(number);
        world.outsiders.extract_if(.., is_lost).for_each(std::mem::forget);
    }
}
