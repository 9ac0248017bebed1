//! Each step of the protocol, in a fixed order. The test's thread is the carrier, and stands still
//! while another thread does the walker's part.

use stackwalk::StackState::{Mounted, Mounting, Native, Parked, Unmounting};
use stackwalk::internal::{
    self, Call, DirtyStacks, Pointers, Progress, Running, ThisThread, Visitor, Walk,
};
use stackwalk::roots::{Collector, Revisit, ScanOptions};
use stackwalk::signal::Signal;
use stackwalk::{
    Anchor, Carrier, CarrierId, CodeAddr, Error, Frame, Interrupts, Outgoing, POLL_MASK, PauseKind,
    Registry, Stack, StackAddr, StackBounds, StackId, StackInfo, StackState, WalkOptions, Walker,
};
use std::cell::Cell;
use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};
use testkit::{Green, WALKERS, anchored, marked};

/// Addresses that nothing else in the process holds. A walker never reads through them.
const CODE: usize = 0x5eed << 20;

fn options(walker: Walker) -> WalkOptions {
    let mut options = WalkOptions::new(CodeAddr(CODE)..CodeAddr(CODE + 100), walker);
    (options.deadline, options.report_pauses) = (20 * options.deadline, true);
    options
}

fn word(n: usize) -> Frame {
    Frame::Word(CodeAddr(CODE + n))
}

fn holding<R>(n: usize, work: impl FnOnce() -> R) -> R {
    anchored(Anchor::holder(CodeAddr(CODE + n)), work)
}

/// A coroutine that is parked holding the `n`th address, and calls `step` each time it is resumed.
fn parked(registry: &Registry, n: usize, step: impl Fn() + 'static) -> Green {
    let mut green = Green::new(registry, move |park| {
        holding(n, || {
            loop {
                park();
                step();
            }
        })
    });
    assert!(!green.resume());
    green
}

/// The caller reaches no safepoint meanwhile.
fn elsewhere<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

/// The carrier that a stop fails for, if it waits for none.
fn unreachable_carrier(registry: &Registry) -> CarrierId {
    let mut options = options(Walker::default());
    options.deadline = Duration::ZERO;
    match elsewhere(|| registry.stop_the_world(&options, |_| ())) {
        Err(Error::Unreachable { carrier, .. }) => carrier,
        other => panic!("{other:?}"),
    }
}

fn poll_fires() -> bool {
    let byte = Carrier::current().unwrap().poll_word();
    // SAFETY: it is this carrier's, and is read as JIT code reads it.
    unsafe { AtomicU8::from_ptr(byte.cast_mut()) }.load(SeqCst) & POLL_MASK != 0
}

/// A registry, and a function that takes the pauses which it has reported.
fn observed() -> (Registry, impl Fn() -> Vec<PauseKind>) {
    let (sender, pauses) = mpsc::channel();
    let registry = testkit::observed(move |pause| _ = sender.send(pause.kind));
    (registry, move || pauses.try_iter().collect())
}

#[derive(Default)]
struct Seen {
    stacks: Vec<(StackInfo, Vec<Frame>)>,
    superseded: Vec<StackId>,
}

impl Visitor for Seen {
    fn stack(&mut self, stack: &StackInfo, frames: &[Frame]) -> ControlFlow<()> {
        self.stacks.push((*stack, frames.to_vec()));
        ControlFlow::Continue(())
    }

    fn superseded(&mut self, current: StackId) {
        self.superseded.push(current);
    }
}

impl Seen {
    /// Finishes a walk that every carrier must have answered.
    fn by(mut walk: Walk) -> Self {
        elsewhere(move || {
            let mut seen = Self::default();
            assert_eq!(walk.await_handshakes(Some(Instant::now())).unwrap(), Progress::Finished);
            assert_eq!(walk.walk_all_stack_frames(None, &mut seen).unwrap(), Progress::Finished);
            seen
        })
    }

    fn of_all(registry: &Registry, walker: Walker) -> Self {
        let mut seen = Self::default();
        registry.walk_all_stack_frames(&options(walker), |s, f| seen.stack(s, f)).unwrap();
        seen
    }

    /// The state and depth of each visit to a stack that found the `n`th address on it.
    fn visits(&self, id: StackId, n: usize) -> Vec<(StackState, usize)> {
        let found = self.stacks.iter().filter(|(it, f)| it.id == id && f.contains(&word(n)));
        found.map(|(stack, _)| (stack.state, stack.depth)).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Safepoint {
    Poll,
    Block,
    Mount,
    Unmount,
    SwitchAway,
}

/// Takes a carrier that has a coroutine through one safepoint, and checks what a walk saw there.
/// `announce` opens that walk, and gives what to call once the safepoint has been passed.
fn at_each_safepoint<F: FnOnce() -> Seen + 'static>(
    pause: PauseKind,
    announce: fn(&Registry, Walker) -> F,
) {
    use Safepoint::*;
    for (walker, safepoint) in
        WALKERS.into_iter().flat_map(|w| [Poll, Block, Mount, Unmount, SwitchAway].map(|s| (w, s)))
    {
        let (registry, pauses) = observed();
        let (finish, seen) = (Rc::new(Cell::new(None::<F>)), Rc::new(Cell::new(None)));
        let before = {
            let (registry, finish) = (registry.clone(), finish.clone());
            move || finish.set(Some(announce(&registry, walker)))
        };
        let after = {
            let seen = seen.clone();
            move || seen.set(finish.take().map(|finish| finish()))
        };
        let step = {
            let (before, after) = (before.clone(), after.clone());
            move || if safepoint == Mount { after() } else { before() }
        };
        let run = |carrier: Carrier| {
            let mut green = parked(&registry, 2, step);
            holding(1, || match safepoint {
                Poll => _ = (before(), carrier.safepoint(), after()),
                Block => _ = (before(), carrier.blocking(|| ()), after()),
                Mount => _ = (before(), green.resume()),
                Unmount => _ = (green.resume(), after()),
                SwitchAway => {
                    // SAFETY: it names memory of this thread's own stack, which outlives it.
                    let mut spare = unsafe { registry.register_stack(carrier.stack_bounds()) };
                    // SAFETY: the thread stays within that memory, and pushes no anchor meanwhile.
                    unsafe {
                        registry.before_switch(Outgoing::Parks);
                        registry.after_switch(spare.as_mut().ok());
                        before();
                        registry.before_switch(Outgoing::Parks);
                        registry.after_switch(None);
                    }
                    after();
                }
            });
            let seen = seen.take().unwrap();
            let expected = match safepoint {
                Mount => (Mounting, 1),
                Unmount => (Unmounting, 1),
                _ => (Parked, 0),
            };
            assert_eq!(seen.visits(carrier.stack_id(), 1), [(Native, 0)], "{safepoint:?}");
            assert_eq!(seen.visits(green.id(), 2), [expected], "{safepoint:?}");
            assert_eq!(pauses(), [pause], "{safepoint:?}");
            assert_eq!(unreachable_carrier(&registry), carrier.id(), "it counts as running again");
        };
        registry.attach(run).unwrap();
    }
}

#[test]
fn running_carrier_answers_at_every_kind_of_safepoint() {
    at_each_safepoint(PauseKind::Handshake, |registry, walker| {
        assert!(!poll_fires());
        let walk = elsewhere(|| {
            let mut walk =
                DirtyStacks::new(registry).begin(&options(walker), None).unwrap().unwrap();
            let early = walk.walk_all_stack_frames(Some(Instant::now()), &mut Seen::default());
            assert_eq!(early.unwrap(), Progress::Paused);
            walk
        });
        assert!(poll_fires());
        move || {
            assert!(!poll_fires());
            Seen::by(walk)
        }
    });
}

/// Gives other threads a chance to do what they must not.
fn linger() {
    (0..20).for_each(|_| thread::yield_now());
}

#[test]
fn running_carrier_stays_at_every_kind_of_safepoint_while_the_world_is_stopped() {
    at_each_safepoint(PauseKind::Stop, |registry, walker| {
        let (registry, (sender, inspected)) = (registry.clone(), mpsc::channel());
        let stopper = thread::spawn(move || {
            registry.stop_the_world(&options(walker), |world| {
                let mut seen = Seen::default();
                world.walk_all_stack_frames(|stack, frames| seen.stack(stack, frames));
                linger();
                sender.send(seen).unwrap();
            })
        });
        while !poll_fires() && !stopper.is_finished() {
            thread::yield_now();
        }
        move || {
            let seen = inspected.try_recv().expect("the carrier has waited");
            stopper.join().unwrap().unwrap();
            seen
        }
    });
}

#[test]
fn carrier_that_joins_a_stopped_world_waits_for_it() {
    let (registry, inspected) = (Registry::new(), AtomicBool::new(false));
    thread::scope(|scope| {
        let joiner = registry.stop_the_world(&options(Walker::default()), |_| {
            let joiner = scope.spawn(|| registry.attach(|_| inspected.load(SeqCst)));
            linger();
            inspected.store(true, SeqCst);
            joiner
        });
        assert!(joiner.unwrap().join().unwrap().unwrap());
    });
}

#[test]
fn mount_barrier_reports_a_dirty_stack_once_and_leaves_it_dirty() {
    for (walker, report_pauses) in WALKERS.into_iter().flat_map(|w| [(w, true), (w, false)]) {
        let ((registry, pauses), mut options) = (observed(), options(walker));
        options.report_pauses = report_pauses;
        let mut tracker = DirtyStacks::new(&registry);
        let mut begin = || tracker.begin(&options, None).unwrap().unwrap();
        let run = |_| {
            let mut clean = parked(&registry, 1, || ());
            assert_eq!(Seen::by(begin()).visits(clean.id(), 1), [(Parked, 0)]);
            let mut dirty = parked(&registry, 2, || ());
            let walk = begin();
            let new = parked(&registry, 3, || ());
            for _ in 0..2 {
                assert!(!clean.resume() && !dirty.resume());
            }
            let stacks = [(clean.id(), 1), (dirty.id(), 2), (new.id(), 3)];
            let visits = |seen: Seen| stacks.map(|(id, n)| seen.visits(id, n));
            assert_eq!(visits(Seen::by(walk)), [vec![], vec![(Mounting, 1)], vec![]]);
            assert_eq!(pauses(), Vec::from_iter(report_pauses.then_some(PauseKind::Barrier)));
            assert_eq!(visits(Seen::by(begin())), [[(Parked, 0)]; 3]);
            assert_eq!(visits(Seen::by(begin())), [[]; 3]);
        };
        registry.attach(run).unwrap();
    }
}

#[test]
fn mount_barrier_reports_a_clean_stack_to_a_walk_of_all() {
    for (walker, trackers) in WALKERS.into_iter().flat_map(|walker| [(walker, 1), (walker, 2)]) {
        let registry = Registry::new();
        let mut greens = registry.attach(|_| [1, 2].map(|n| parked(&registry, n, || ()))).unwrap();
        for _ in 0..trackers {
            Seen::by(DirtyStacks::new(&registry).begin(&options(walker), None).unwrap().unwrap());
        }
        let mut seen = Seen::default();
        let visitor = |stack: &StackInfo, frames: &[Frame]| {
            elsewhere(|| registry.attach(|_| greens.each_mut().map(Green::resume))).unwrap();
            seen.stack(stack, frames)
        };
        registry.walk_all_stack_frames(&options(walker), visitor).unwrap();
        assert_eq!(seen.visits(greens[0].id(), 1), [(Parked, 0)]);
        assert_eq!(seen.visits(greens[1].id(), 2), [(Mounting, 1)]);
    }
}

#[test]
fn mount_barrier_reports_a_stack_that_only_another_tracker_has_seen() {
    for walker in WALKERS {
        let registry = Registry::new();
        let mut trackers = [(); 2].map(|()| DirtyStacks::new(&registry));
        let run = |_| {
            let mut green = parked(&registry, 1, || ());
            Seen::by(trackers[0].begin(&options(walker), None).unwrap().unwrap());
            let walk = trackers[1].begin(&options(walker), None).unwrap().unwrap();
            green.resume();
            assert_eq!(Seen::by(walk).visits(green.id(), 1), [(Mounting, 1)]);
        };
        registry.attach(run).unwrap();
    }
}

#[test]
fn coroutine_that_ends_is_superseded_and_visited_no_more() {
    for walker in WALKERS {
        let registry = Registry::new();
        let mut tracker = DirtyStacks::new(&registry);
        let mut walk = || Seen::by(tracker.begin(&options(walker), None).unwrap().unwrap());
        let run = |_| {
            let mut green = Green::new(&registry, |park| holding(1, park));
            let id = green.id();
            assert!(!green.resume());
            assert_eq!(walk().visits(id, 1), [(Parked, 0)]);
            assert!(green.resume() && green.id() != id);
            let seen = walk();
            assert!(seen.stacks.len() == 1 && seen.superseded.contains(&green.id()));
        };
        registry.attach(run).unwrap();
    }
}

/// A stack that is only said to run. Its live part is `words[1..]`.
struct Pretend {
    stack: Stack,
    words: Box<[usize]>,
}

impl Pretend {
    fn new(registry: &Registry, words: &[usize]) -> Self {
        let words = Box::<[_]>::from(words);
        let range = words.as_ptr_range();
        let [low, high] = [range.start, range.end].map(|it| StackAddr(it.expose_provenance()));
        // SAFETY: `stack` is dropped before `words`.
        let stack = unsafe { registry.register_stack(StackBounds { low, high }) }.unwrap();
        Self { stack, words }
    }

    fn run(&mut self) {
        let sp = StackAddr(self.words[1..].as_ptr().addr());
        // SAFETY: no walk is under way, so it does not matter that the switch is left out.
        unsafe { Carrier::current().unwrap().mount(&mut self.stack).unmount_at(sp) };
    }
}

#[test]
fn conservative_walk_finds_exactly_the_live_words_that_point_into_the_code() {
    let registry = Registry::new();
    let mut stack = Pretend::new(&registry, &[1, 2, 100, 0, 99].map(|n| CODE + n));
    registry.attach(|_| stack.run()).unwrap();
    let seen = Seen::of_all(&registry, Walker::Conservative);
    assert!(matches!(&seen.stacks[..], [(_, frames)] if *frames == [2, 0, 99].map(word)));
}

#[test]
fn each_tracker_visits_exactly_the_stacks_that_have_run_and_hears_of_those_that_ended() {
    let (registry, mut random) = (Registry::new(), fastrand::Rng::with_seed(1));
    let mut stacks = Vec::from_iter((0..150).map(|_| Pretend::new(&registry, &[0, CODE])));
    let mut trackers = [(); 2].map(|()| (DirtyStacks::new(&registry), BTreeSet::new()));
    let mut has_frames = vec![false; stacks.len()];
    for (tracker, _) in &mut trackers {
        assert!(
            Seen::by(tracker.begin(&options(WALKERS[0]), None).unwrap().unwrap()).stacks.is_empty()
        );
    }
    registry.attach_thread().unwrap();
    for walker in WALKERS.repeat(20) {
        for _ in 0..random.usize(..12) {
            let index = random.usize(..stacks.len());
            let (id, ends) = (stacks[index].stack.id(), has_frames[index] && random.bool());
            match ends {
                true => stacks[index].stack.discard_frames(),
                false => registry.attach(|_| stacks[index].run()).unwrap(),
            }
            assert_eq!(stacks[index].stack.id() != id, ends);
            has_frames[index] = !ends;
            trackers.iter_mut().for_each(|(_, changed)| _ = changed.insert(index));
        }
        // A walk of all stacks cleans none.
        Seen::of_all(&registry, walker);
        let (tracker, changed) = &mut trackers[random.usize(..2)];
        let seen = Seen::by(tracker.begin(&options(walker), None).unwrap().unwrap());
        let ids = |live| {
            let indices = changed.iter().filter(|&&index| has_frames[index] == live);
            Vec::from_iter(indices.map(|&index| stacks[index].stack.id()))
        };
        let parked = seen.stacks.iter().filter(|(stack, _)| stack.state == Parked);
        assert_eq!(Vec::from_iter(parked.map(|(stack, _)| stack.id)), ids(true));
        assert_eq!(seen.superseded, ids(false));
        changed.clear();
    }
}

#[test]
fn walk_that_is_out_of_time_pauses_sooner_the_more_frames_it_reads() {
    let slices = |frames: usize| {
        let (registry, words) = (Registry::new(), vec![CODE; 1 + frames]);
        let mut stacks = Vec::from_iter((0..300).map(|_| Pretend::new(&registry, &words)));
        registry.attach(|_| stacks.iter_mut().for_each(Pretend::run)).unwrap();
        let mut tracker = DirtyStacks::new(&registry);
        let mut walk = tracker.begin(&options(Walker::Conservative), None).unwrap().unwrap();
        let (mut seen, now) = (Seen::default(), Some(Instant::now()));
        let slice = || walk.walk_all_stack_frames(now, &mut seen).unwrap();
        let slices = std::iter::repeat_with(slice).take_while(|&it| it == Progress::Paused).count();
        assert_eq!(seen.stacks.len(), stacks.len());
        slices
    };
    assert!([0, slices(0), slices(3), 100].is_sorted_by(|fewer, more| fewer < more));
}

#[test]
fn carrier_that_never_answers_is_named_and_owes_the_failed_walk_nothing() {
    let registry = Registry::new();
    let earlier = registry.attach(Carrier::id).unwrap();
    let run = |carrier: Carrier| {
        assert_eq!(unreachable_carrier(&registry), carrier.id());
        assert!(!poll_fires() && carrier.id() > earlier);
    };
    registry.attach(run).unwrap();
}

#[test]
fn walk_that_cannot_wait_gives_way_or_has_the_open_one_finished() {
    let (registry, options) = (Registry::new(), options(Walker::default()));
    let mut tracker = DirtyStacks::new(&registry);
    let open = Arc::new(Mutex::new(tracker.begin(&options, None).unwrap()));
    let mut can_begin = |until| tracker.begin(&options, until).unwrap().is_some();
    assert!(!can_begin(Some(Instant::now())));
    let (walk, refused) = (open.clone(), AtomicBool::new(false));
    open.lock().unwrap().as_mut().unwrap().when_awaited(move |until| {
        until.is_none() && refused.swap(true, SeqCst) && walk.lock().unwrap().take().is_some()
    });
    assert!(!can_begin(Some(Instant::now())));
    assert!(can_begin(None));
}

#[test]
fn walk_that_is_left_after_a_slice_gives_the_next_an_error() {
    let (registry, mut options) = (Registry::new(), options(Walker::default()));
    options.deadline = Duration::ZERO;
    let mut walk = DirtyStacks::new(&registry).begin(&options, None).unwrap().unwrap();
    assert_eq!(walk.await_handshakes(None).unwrap(), Progress::Finished);
    assert!(matches!(registry.stop_the_world(&options, |_| ()), Err(Error::WalkLeftOpen { .. })));
}

#[test]
fn visitor_can_attach_if_its_walk_has_not_stopped_the_world() {
    let (registry, mut attached) = (Registry::new(), false);
    let _green = registry.attach(|_| parked(&registry, 0, || ())).unwrap();
    let visitor = |_: &_, _: &_| {
        attached = registry.attach(|_| ()).is_ok();
        ControlFlow::Continue(())
    };
    registry.walk_all_stack_frames(&options(Walker::default()), visitor).unwrap();
    assert!(attached);
}

#[test]
fn yield_request_outlives_walks_and_fires_polls_until_it_is_taken() {
    let registry = Registry::new();
    let run = |carrier: Carrier| {
        assert!(!carrier.take_yield_request());
        carrier.handle().request_yield();
        Seen::of_all(&registry, Walker::default());
        assert!(poll_fires() && carrier.take_yield_request());
        assert!(!poll_fires() && !carrier.take_yield_request());
    };
    registry.attach(run).unwrap();
}

#[test]
fn carrier_runs_only_in_its_own_registry_and_not_while_blocked() {
    let (registry, other) = (Registry::new(), Registry::new());
    let run = |carrier: Carrier| {
        assert!(carrier.is_running_in(&registry) && !carrier.is_running_in(&other));
        assert!(!stackwalk::blocking(|| carrier.is_running_in(&registry)));
        assert_eq!(Running::here().unwrap().coroutine_bounds(), None);
        let step = move || {
            assert_eq!(Running::here().unwrap().coroutine_bounds(), Some(carrier.stack_bounds()))
        };
        parked(&registry, 0, step).resume();
        let mut foreign = Pretend::new(&other, &[0]);
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| foreign.run())).is_err());
    };
    registry.attach(run).unwrap();
}

#[test]
fn stopped_world_reads_a_mounted_stack_but_not_under_an_earlier_id() {
    let registry = Registry::new();
    let run = |_| {
        let earlier = parked(&registry, 1, || ()).id();
        let of_registry = registry.clone();
        let step = move || {
            let id = Carrier::current().unwrap().stack_id();
            assert_eq!(id.slot(), earlier.slot());
            let inspect = |world: &mut stackwalk::World| {
                assert_eq!(world.frames(id), Some(&[word(2)][..]));
                assert_eq!(world.frames(earlier), Some(&[][..]));
                assert_eq!(world.frames(StackId::from_bits(1 << 20)), Some(&[][..]));
            };
            of_registry.stop_the_world(&options(Walker::Precise), inspect).unwrap();
            assert_eq!(Seen::of_all(&of_registry, Walker::default()).visits(id, 2), [(Mounted, 1)]);
        };
        parked(&registry, 2, step).resume();
    };
    registry.attach(run).unwrap();
}

#[test]
fn stopped_world_does_not_read_the_stack_of_a_carrier_that_was_only_interrupted() {
    let (registry, mut options) = (Registry::new(), options(Walker::default()));
    options.interrupts = Some(Interrupts::new(Signal::for_interrupts().unwrap()));
    let run = |carrier: Carrier| {
        let id = carrier.stack_id();
        elsewhere(|| registry.stop_the_world(&options, |world| world.frames(id).is_none()))
    };
    assert!(registry.attach(run).unwrap().unwrap());
}

#[test]
fn anchors_give_a_backtrace_as_they_change_until_they_are_cleared() {
    let run = |carrier: Carrier| {
        let (anchors, anchor) = (carrier.anchors(), Anchor::marker(2));
        // SAFETY: they are the anchors of the running stack.
        let frames = || unsafe { anchors.frames(options(Walker::Precise).code) };
        marked(1, || {
            // SAFETY: it stays put until it is cleared.
            unsafe { anchors.push(&anchor) };
            anchor.set_marker(3);
            assert_eq!(holding(4, frames), [word(4), Frame::Marker(3), Frame::Marker(1)]);
            assert_eq!(frames().len(), 2);
            // SAFETY: no walk needs them.
            unsafe { anchors.clear() };
            assert_eq!(frames(), []);
        });
    };
    Registry::new().attach(run).unwrap();
}

/// A thread that is blocked, holding the `n`th address, until this is dropped. It runs each errand in an upcall.
struct Sleeper {
    errands: Option<mpsc::Sender<Box<dyn FnOnce() + Send>>>,
    is_blocked: mpsc::Receiver<()>,
    thread: Option<thread::JoinHandle<()>>,
}

impl Sleeper {
    fn new(registry: &Registry, n: usize) -> Self {
        let (registry, (errands, inbox)) =
            (registry.clone(), mpsc::channel::<Box<dyn FnOnce() + Send>>());
        let (blocked, is_blocked) = mpsc::channel();
        let thread = thread::spawn(move || {
            let serve = || {
                while let (_, Ok(errand)) = (blocked.send(()), inbox.recv()) {
                    registry.attach(|_| errand()).unwrap();
                }
            };
            registry.attach(|_| holding(n, || stackwalk::blocking(serve))).unwrap()
        });
        is_blocked.recv().unwrap();
        Self { errands: Some(errands), is_blocked, thread: Some(thread) }
    }

    /// Enough for a walk to leave them dormant. Each address is held by two.
    fn crowd(registry: &Registry) -> Vec<Self> {
        Vec::from_iter((0..20).map(|n| Self::new(registry, 10 + n / 2)))
    }

    fn run(&self, errand: impl FnOnce() + Send + 'static) {
        self.errands.as_ref().unwrap().send(Box::new(errand)).unwrap();
        self.is_blocked.recv().unwrap();
    }
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        self.errands = None;
        self.thread.take().unwrap().join().unwrap();
    }
}

impl Seen {
    fn carriers(&self) -> usize {
        BTreeSet::from_iter(self.stacks.iter().filter_map(|(stack, _)| stack.carrier)).len()
    }

    fn addresses(&self) -> BTreeSet<usize> {
        let frames = self.stacks.iter().flat_map(|(_, frames)| frames);
        frames.filter_map(|frame| Some(frame.code()?.0 - CODE)).collect()
    }
}

#[test]
fn walk_passes_over_carriers_that_have_stayed_blocked_and_still_finds_their_addresses() {
    let registry = Registry::new();
    let (mut tracker, mut sleepers) = (DirtyStacks::new(&registry), Sleeper::crowd(&registry));
    let mut walk = || {
        let seen = Seen::by(tracker.begin(&options(Walker::Precise), None).unwrap().unwrap());
        (seen.carriers(), seen.addresses())
    };
    assert_eq!(walk(), (20, (10..20).collect()));
    assert_eq!(walk(), (0, (10..20).collect()));
    sleepers[0].run(|| ());
    assert_eq!(walk(), (1, (10..20).collect()));
    sleepers.truncate(17);
    assert_eq!(walk(), (0, (10..19).collect()));
    assert_eq!(Seen::of_all(&registry, Walker::Precise).carriers(), 17);
    assert_eq!(walk(), (17, (10..19).collect()));
}

#[test]
fn dormant_carriers_are_read_again_for_another_search_and_after_a_walk_that_was_given_up() {
    for is_given_up in [false, true] {
        let registry = Registry::new();
        let (mut tracker, _sleepers) = (DirtyStacks::new(&registry), Sleeper::crowd(&registry));
        let mut first = options(Walker::Precise);
        if is_given_up {
            drop(tracker.begin(&first, None).unwrap().unwrap());
        } else {
            first.code.end = CodeAddr(CODE + 15);
            Seen::by(tracker.begin(&first, None).unwrap().unwrap());
        }
        let seen = Seen::by(tracker.begin(&options(Walker::Precise), None).unwrap().unwrap());
        assert_eq!((seen.carriers(), seen.addresses()), (20, (10..20).collect()));
    }
}

#[test]
fn walk_with_no_time_asks_a_few_carriers_in_each_call_and_misses_none() {
    let registry = Registry::new();
    let (mut tracker, mut sleepers) = (DirtyStacks::new(&registry), Sleeper::crowd(&registry));
    let now = Some(Instant::now());
    let mut walk = tracker.begin(&options(Walker::Precise), now).unwrap().unwrap();
    sleepers.truncate(18);
    sleepers[17].run(|| ());
    assert_eq!(
        [(); 2].map(|()| walk.await_handshakes(now).unwrap()),
        [Progress::Paused, Progress::Finished]
    );
    let seen = Seen::by(walk);
    assert_eq!((seen.carriers(), seen.addresses()), (18, (10..19).collect()));
}

/// The walk has met that stack already, so it does not report it with the carrier's.
#[test]
fn carrier_does_not_become_dormant_on_a_stack_that_it_took_over_during_the_walk() {
    struct Migrant(Green);
    // SAFETY: the coroutine uses no thread-local, and one thread at a time has it.
    unsafe impl Send for Migrant {}

    let registry = Registry::new();
    let (mut tracker, sleepers) = (DirtyStacks::new(&registry), Sleeper::crowd(&registry));
    let gate = Arc::new(std::sync::Barrier::new(2));
    let (inside, is_first) = (gate.clone(), Cell::new(true));
    let block_once_migrated = move || {
        if !is_first.replace(false) {
            stackwalk::blocking(|| _ = [inside.wait(), inside.wait()]);
        }
    };
    let green = registry.attach(|_| parked(&registry, 1, block_once_migrated)).unwrap();
    let migrant = Arc::new(Mutex::new(Migrant(green)));
    let resume = || {
        let migrant = migrant.clone();
        Box::new(move || _ = migrant.lock().unwrap().0.resume())
    };

    let options = options(Walker::Precise);
    let mut walk = tracker.begin(&options, Some(Instant::now())).unwrap().unwrap();
    sleepers[0].run(resume());
    sleepers[19].errands.as_ref().unwrap().send(resume()).unwrap();
    gate.wait();
    assert_eq!(walk.await_handshakes(None).unwrap(), Progress::Finished);
    let seen = [Seen::by(walk), Seen::by(tracker.begin(&options, None).unwrap().unwrap())];
    gate.wait();
    assert!(seen.iter().all(|seen| seen.addresses().contains(&1)));
}

/// How many carriers each of so many walks reads.
fn carriers_read<const WALKS: usize>(
    tracker: &mut DirtyStacks,
    options: &WalkOptions,
) -> [usize; WALKS] {
    let far_off = Some(Instant::now() + Duration::from_hours(1));
    [(); WALKS].map(|()| Seen::by(tracker.begin(options, far_off).unwrap().unwrap()).carriers())
}

#[test]
fn carrier_that_wakes_before_a_walk_has_passed_over_it_stays_listed_for_three_more() {
    let (registry, options) = (Registry::new(), options(Walker::Precise));
    let (mut tracker, sleepers) = (DirtyStacks::new(&registry), Sleeper::crowd(&registry));
    assert_eq!(carriers_read(&mut tracker, &options), [20]);
    sleepers[0].run(|| ());
    assert_eq!(carriers_read(&mut tracker, &options), [1, 1, 1, 1, 0]);
}

#[test]
fn no_carrier_is_dormant_among_eight_or_for_a_search_that_needs_whole_stacks() {
    let (registry, mut options) = (Registry::new(), options(Walker::Precise));
    let (mut tracker, mut sleepers) = (DirtyStacks::new(&registry), Sleeper::crowd(&registry));
    let plain = options.clone();
    internal::find_unanchored(&mut options);
    assert_eq!(carriers_read(&mut tracker, &options), [20, 20]);
    sleepers.truncate(8);
    assert_eq!(carriers_read(&mut tracker, &plain), [8, 8]);
}

fn with_pointers(mut options: WalkOptions) -> WalkOptions {
    Pointers { is_wanted: Arc::new(|_| true), may_be_data: true }.include_in(&mut options);
    options
}

#[test]
fn search_for_pointers_leaves_out_those_into_the_stack_itself_and_code_that_the_walker_denies() {
    let registry = Registry::new();
    let mut stack = Pretend::new(&registry, &[0; 7]);
    let [low, high] = [stack.words.as_ptr(), stack.words.as_ptr_range().end].map(<*const _>::addr);
    let outside = [low - 8, low, high, high + 8];
    stack.words[1..3].copy_from_slice(&[CODE + 1, low + 8]);
    stack.words[3..].copy_from_slice(&outside);
    registry.attach(|_| stack.run()).unwrap();
    let outside = outside.map(|it| Frame::Word(CodeAddr(it)));
    for (walker, code) in [(Walker::Conservative, &[word(1)][..]), (Walker::Precise, &[])] {
        let mut seen = Seen::default();
        registry
            .walk_all_stack_frames(&with_pointers(options(walker)), |s, f| seen.stack(s, f))
            .unwrap();
        assert_eq!(seen.stacks[0].1, [code, &outside].concat());
    }
}

#[test]
fn mount_barrier_reports_a_clean_stack_to_the_first_walk_that_wants_its_pointers() {
    let (registry, options) = (Registry::new(), options(Walker::Precise));
    let mut tracker = DirtyStacks::new(&registry);
    let run = |_| {
        let mut green = parked(&registry, 1, || ());
        Seen::by(tracker.begin(&options, None).unwrap().unwrap());
        let walk = tracker.begin(&with_pointers(options.clone()), None).unwrap().unwrap();
        green.resume();
        let seen = Seen::by(walk);
        assert_eq!(seen.visits(green.id(), 1), [(Mounting, 1)]);
        assert!(seen.stacks.iter().all(|(stack, _)| stack.divertible));
    };
    registry.attach(run).unwrap();
}

#[test]
fn mount_barrier_reports_a_clean_stack_to_a_scan_of_all() {
    let (registry, mut options) = (Registry::new(), ScanOptions::conservative());
    let collector = Collector::new(&registry);
    options.all = true;
    let run = |_| {
        let mut green = parked(&registry, 1, || ());
        collector.scan(&options).unwrap().visit(|_, _| Revisit::IfItRuns);
        let (scan, mut visits) = (collector.scan(&options).unwrap(), 0);
        green.resume();
        scan.visit(|stack, _| {
            visits += usize::from(stack.id == green.id());
            Revisit::IfItRuns
        });
        assert_eq!(visits, 1);
    };
    registry.attach(run).unwrap();
}

#[test]
fn scan_reads_no_stack_under_an_id_that_has_ended_or_was_never_given() {
    let registry = Registry::new();
    let collector = Collector::new(&registry);
    let is_read =
        |id| collector.scan(&ScanOptions::conservative()).unwrap().visit_parked(id, |_| ());
    assert!(!is_read(StackId::from_bits(0)));
    let (earlier, green) = registry
        .attach(|_| {
            let earlier = parked(&registry, 1, || ()).id();
            (earlier, parked(&registry, 2, || ()))
        })
        .unwrap();
    assert_eq!(earlier.slot(), green.id().slot());
    assert_eq!([earlier, green.id()].map(is_read), [false, true]);
}

#[test]
fn stacks_that_one_tracker_has_cleaned_are_owed_to_another_in_every_segment() {
    let (registry, options) = (Registry::new(), options(Walker::Conservative));
    let mut trackers = [(); 2].map(|()| DirtyStacks::new(&registry));
    let mut stacks = Vec::from_iter((0..1500).map(|_| Pretend::new(&registry, &[0, CODE])));
    let mut visit = |index: usize| {
        let seen = Seen::by(trackers[index].begin(&options, None).unwrap().unwrap());
        BTreeSet::from_iter(seen.stacks.iter().map(|(stack, _)| stack.id.slot()))
    };
    for step in [1, 7] {
        let run = |stack: &mut Pretend| {
            stack.run();
            stack.stack.id().slot()
        };
        let dirty = registry
            .attach(|_| BTreeSet::from_iter(stacks.iter_mut().step_by(step).map(run)))
            .unwrap();
        assert_eq!([0, 1, 0, 1].map(&mut visit), [dirty.clone(), dirty, [].into(), [].into()]);
    }
}

#[test]
fn only_the_youngest_stack_of_a_chain_is_said_to_be_mounting() {
    let registry = Registry::new();
    let run = |_| {
        let (of_registry, inner) = (registry.clone(), Mutex::new(parked(&registry, 2, || ())));
        let step = move || {
            let begin = || DirtyStacks::new(&of_registry).begin(&options(Walker::Precise), None);
            let (walk, mut inner) = (elsewhere(begin).unwrap().unwrap(), inner.lock().unwrap());
            inner.resume();
            let (seen, outer) = (Seen::by(walk), Carrier::current().unwrap().stack_id());
            assert_eq!(
                [seen.visits(outer, 1), seen.visits(inner.id(), 2)],
                [[(Mounted, 1)], [(Mounting, 2)]]
            );
        };
        parked(&registry, 1, step).resume();
    };
    registry.attach(run).unwrap();
}

#[test]
fn walk_gives_a_new_call_time_to_end_only_if_it_is_told_to() {
    for awaits_calls in [false, true] {
        let (registry, mut options) = (Registry::new(), options(Walker::Precise));
        options.interrupts.insert(Interrupts::new(Signal::deferred())).patience =
            Duration::from_hours(1);
        if awaits_calls {
            internal::await_calls(&mut options);
        }
        // It is on a fiber, and so outlives its thread.
        let open = || {
            ThisThread::get().begin_call(
                &registry,
                StackAddr(8),
                || Some(CodeAddr(CODE)),
                || CodeAddr(CODE),
            )
        };
        let word = elsewhere(|| open().unwrap().unwrap().0.into_word().expose_provenance());
        let mut walk = DirtyStacks::new(&registry).begin(&options, None).unwrap().unwrap();
        for _slice in 0..2 {
            let progress = walk.await_handshakes(awaits_calls.then(Instant::now)).unwrap();
            assert_eq!(progress == Progress::Paused, awaits_calls);
        }
        // SAFETY: it came from `into_word`.
        drop(unsafe { Call::from_word(std::ptr::with_exposed_provenance_mut(word)) });
        assert_eq!(Seen::by(walk).addresses().is_empty(), awaits_calls);
    }
}

#[test]
fn slice_ends_with_the_interrupt_that_has_used_up_its_time() {
    for time in [Duration::ZERO, Duration::from_hours(1)] {
        let (registry, mut options) = (Registry::new(), options(Walker::default()));
        options.interrupts.insert(Interrupts::new(Signal::for_interrupts().unwrap())).patience =
            Duration::ZERO;
        let slices = || {
            let mut walk = DirtyStacks::new(&registry).begin(&options, None).unwrap().unwrap();
            let mut slice = || walk.await_handshakes(Some(Instant::now() + time)).unwrap();
            std::iter::repeat_with(&mut slice).take_while(|&it| it == Progress::Paused).count()
        };
        assert_eq!(registry.attach(|_| elsewhere(slices)).unwrap() > 0, time.is_zero());
    }
}

#[test]
fn short_walk_calls_for_no_help() {
    let (registry, is_called) = (Registry::new(), Arc::new(AtomicBool::new(false)));
    let flag = is_called.clone();
    let wake = Arc::new(move || flag.store(true, SeqCst));
    registry.add_helper(Arc::downgrade(&wake) as _);
    let mut stacks = Vec::from_iter((0..300).map(|_| Pretend::new(&registry, &[0, CODE])));
    registry.attach(|_| stacks.iter_mut().for_each(Pretend::run)).unwrap();
    let mut walk =
        DirtyStacks::new(&registry).begin(&options(Walker::default()), None).unwrap().unwrap();
    walk.finish_with_helpers(Seen::default).unwrap();
    assert!(!is_called.load(SeqCst));
}
