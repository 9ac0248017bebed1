//! Making way for a walk that somebody waits for.
//!
//! With more threads than cores, a carrier answers only once it gets a core, and would then keep that for a time
//! slice while the others, and the walker, wait for theirs. So one that answers late sleeps until the walk ends. With
//! over two running carriers to a core they all do: the walker could not count on a core to ask them from.
//!
//! It sleeps, because a yield gives the core only to a thread that the kernel thinks is owed time. And it wakes by
//! itself, because a thread that the walker woke would take the walker's core.
//!
//! The sleep has a limit, and no walk asks again for twice that long. So cycles that run back to back leave the program two
//! thirds of the time.

use super::record::CarrierRecord;
use crate::sync::Ordering::Relaxed;
use crate::sync::throttle::Throttle;
use crate::sync::{Arc, IS_MODEL};
use crate::sys::sleep;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

/// A carrier makes way for at most a short walk, and a turn on a core for each that was asked.
const SHORT_WALK: Duration = Duration::from_micros(800);
const TURN: Duration = Duration::from_micros(100);
/// How often meanwhile it looks whether the walk has ended.
const LOOKS: u32 = 4;
/// The walker has work to finish after its walk, such as a sweep.
const SWEEP: Duration = Duration::from_micros(150);
/// For this many times that limit afterwards no other walk may ask, so that cycles run back to back starve nobody.
const REST: u32 = 2;

/// Relaxed throughout, and hidden from loom: it only decides who sleeps, and for how long. Times are the throttle's.
#[derive(Default)]
pub(crate) struct MakeWay {
    throttle: Throttle,
    /// When a walk last asked, and how many it asked.
    asked_at: AtomicU64,
    asked: AtomicUsize,
    /// Those who count as blocked, and will soon want a core.
    sleepers: AtomicUsize,
    /// When a walk last closed while there were any.
    closed_at: AtomicU64,
}

impl MakeWay {
    fn limit(&self) -> Duration {
        SHORT_WALK + TURN * self.asked.load(Relaxed) as u32
    }

    fn since(&self, moment: &AtomicU64) -> Duration {
        Duration::from_nanos(self.throttle.now().saturating_sub(moment.load(Relaxed)))
    }

    /// Says whether the open walk may ask this many.
    fn may_ask(&self, count: usize) -> bool {
        let may = IS_MODEL || self.throttle.is_open();
        if may {
            self.asked.store(count, Relaxed);
            self.asked_at.store(self.throttle.now(), Relaxed);
            self.throttle.close_for((1 + REST) * self.limit());
        }
        may
    }

    /// Says whether the walk that is opening asks all `carriers`.
    pub(super) fn asks_all(&self, carriers: &[Arc<CarrierRecord>]) -> bool {
        if IS_MODEL || carriers.len() <= 2 {
            return false;
        }
        let running = carriers.iter().filter(|it| !it.word.load().is_blocked()).count();
        let runnable = running + self.sleepers.load(Relaxed);
        runnable > 2 && runnable.div_ceil(2) > cores() && self.may_ask(runnable)
    }

    /// Asks those of `late` that still owe the open walk an answer, and says whether they will make way.
    pub(crate) fn ask(&self, late: &[Arc<CarrierRecord>]) -> bool {
        let may_ask = self.may_ask(late.len());
        late.iter().filter(|_| may_ask).for_each(|carrier| carrier.word.ask_to_make_way());
        may_ask
    }

    /// For a forked child, which has none of their threads.
    pub(crate) fn forget_sleepers(&self) {
        self.sleepers.store(0, Relaxed);
    }

    pub(super) fn note_closing(&self) {
        if self.sleepers.load(Relaxed) > 0 {
            self.closed_at.store(self.throttle.now(), Relaxed);
        }
    }

    /// The caller is the thread of `carrier`, and is blocked, so that later walks go on without it.
    pub(super) fn sleep(&self, carrier: &CarrierRecord) {
        if IS_MODEL {
            return;
        }
        self.sleepers.fetch_add(1, Relaxed);
        // It may sleep through to a later walk that asks too.
        while carrier.word.load().is_making_way() && self.since(&self.asked_at) < self.limit() {
            sleep(self.limit() / LOOKS);
        }
        if self.since(&self.closed_at) < SWEEP {
            sleep(SWEEP);
        }
        self.sleepers.fetch_sub(1, Relaxed);
    }
}

/// Asking reads files, so it is done once. A lock could be left held by a fork.
fn cores() -> usize {
    static CORES: AtomicUsize = AtomicUsize::new(0);
    if CORES.load(Relaxed) == 0 {
        CORES.store(std::thread::available_parallelism().map_or(usize::MAX, usize::from), Relaxed);
    }
    CORES.load(Relaxed)
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::registry::{CarrierState, Demands};
    use crate::walk::DirtyStacks;
    use crate::{CarrierId, Registry};
    use crate::{CodeAddr, WalkOptions, Walker};

    /// So many that their limit, and the rest after it, outlast any test.
    const MULTITUDE: usize = 100_000_000;

    fn running() -> Arc<CarrierRecord> {
        CarrierRecord::new(CarrierId(0), &Registry::new())
    }

    fn late(make_way: bool) -> Arc<CarrierRecord> {
        let (carrier, demands) = (running(), Demands { make_way, ..Demands::default() });
        let _ = carrier.word.announce(CarrierState::announcing(Default::default(), demands));
        carrier
    }

    fn blocked() -> Arc<CarrierRecord> {
        let carrier = running();
        carrier.word.join(CarrierState::default());
        carrier
    }

    fn after_asking(count: usize) -> MakeWay {
        let way = MakeWay::default();
        assert!(way.may_ask(count));
        way
    }

    #[test]
    fn limit_is_a_short_walk_and_a_turn_each() {
        assert_eq!(after_asking(12).limit(), Duration::from_millis(2));
    }

    #[test]
    fn no_walk_asks_again_for_three_times_the_limit() {
        let way = after_asking(12);
        while !way.throttle.is_open() {}
        assert!(way.since(&way.asked_at) >= 3 * way.limit());
        assert!(way.may_ask(1));
    }

    #[test]
    fn only_those_who_owe_an_answer_are_asked() {
        let carriers = [late(false), running()];
        assert!(MakeWay::default().ask(&carriers));
        assert_eq!(carriers.map(|it| it.word.load().is_making_way()), [true, false]);

        let carriers = [late(false)];
        assert!(!after_asking(MULTITUDE).ask(&carriers));
        assert!(!carriers[0].word.load().is_making_way());
    }

    #[test]
    fn all_are_asked_once_over_two_want_each_core() {
        let asks_all = |runners, sleepers: usize, waiters| {
            let way = MakeWay { sleepers: sleepers.into(), ..MakeWay::default() };
            way.asks_all(&[vec![running(); runners], vec![blocked(); waiters]].concat())
        };
        let full = 2 * usize::from(std::thread::available_parallelism().unwrap());
        assert!(!asks_all(full, 0, 5));
        assert!(asks_all(full + 1, 0, 0));
        assert!(asks_all(full, 1, 1));
    }

    #[test]
    fn carrier_runs_on_at_the_limit_though_the_walk_is_open() {
        let way = after_asking(12);
        way.sleep(&late(true));
        assert!(way.since(&way.asked_at) >= way.limit());
        assert_eq!(way.sleepers.load(Relaxed), 0);
    }

    #[test]
    fn carrier_runs_on_before_the_limit_once_the_walk_has_closed() {
        let way = after_asking(MULTITUDE);
        way.sleep(&running());
        assert!(way.since(&way.asked_at) < way.limit());
    }

    #[test]
    fn closing_is_noted_only_while_some_carrier_sleeps_and_a_forked_child_has_none() {
        let way = after_asking(1);
        let is_noted = || {
            while way.throttle.now() == 0 {}
            way.note_closing();
            way.closed_at.swap(0, Relaxed) != 0
        };
        way.sleepers.store(1, Relaxed);
        assert!(is_noted());
        way.forget_sleepers();
        assert!(!is_noted());
    }

    #[test]
    fn only_a_walk_that_is_waited_for_and_stops_nobody_asks_all() {
        let asks_all = |makes_way: bool, walk: fn(&Registry, &WalkOptions)| {
            let (registry, gate) = (Registry::new(), std::sync::Barrier::new(4));
            let mut options = WalkOptions::new(CodeAddr(1)..CodeAddr(2), Walker::Precise);
            options.make_way_after = makes_way.then_some(Duration::MAX);
            let way = &registry.shared.carriers.make_way;
            way.sleepers.store(MULTITUDE, Relaxed);
            std::thread::scope(|scope| {
                for _ in 0..3 {
                    scope.spawn(|| {
                        (
                            registry.attach_thread(),
                            gate.wait(),
                            gate.wait(),
                            registry.detach_thread(),
                        )
                    });
                }
                gate.wait();
                walk(&registry, &options);
                gate.wait();
            });
            way.asked.load(Relaxed) > 0
        };
        let awaited = |registry: &_, options: &_| {
            drop(DirtyStacks::new(registry).begin(options, None).unwrap())
        };
        assert!(asks_all(true, awaited) && !asks_all(false, awaited));
        assert!(!asks_all(true, |registry, options| registry
            .stop_the_world(options, |_| ())
            .unwrap()));
        assert!(!asks_all(true, |registry, options| {
            drop(
                DirtyStacks::new(registry).begin(options, Some(std::time::Instant::now())).unwrap(),
            )
        }));
    }

    #[test]
    fn two_carriers_are_never_all_asked() {
        let way = MakeWay::default();
        way.sleepers.store(MULTITUDE, Relaxed);
        assert!(!way.asks_all(&[running(), running()]));
    }

    #[test]
    fn carrier_leaves_the_walker_time_to_sweep() {
        let way = MakeWay::default();
        let carrier = running();
        for _ in 0..10 {
            way.closed_at.store(way.throttle.now(), Relaxed);
            way.sleep(&carrier);
            assert!(way.since(&way.closed_at) >= SWEEP);
        }
    }
}
