//! Making way for a walk that somebody waits for.
//!
//! With more threads than cores, a carrier answers only once it gets a core, and would then keep that for a time
//! slice while the others, and the walker, wait for theirs. So one that answers late sleeps until the walk ends. In a
//! *crowd*, of over two running carriers to a core, they all do: the walker could not count on a core to ask them from.
//!
//! It sleeps, because a yield gives the core only to a thread that the kernel thinks is owed time. And it wakes by
//! itself, because a thread that the walker woke would take the walker's core.

use super::record::CarrierRecord;
use super::word::{BLOCKED, MAKE_WAY, REQUESTED};
use crate::sync::Ordering::Relaxed;
use crate::sync::{Arc, IS_MODEL};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

/// A carrier makes way for at most a short walk, and a turn on a core for each that was asked.
const SHORT_WALK: Duration = Duration::from_micros(800);
const TURN: Duration = Duration::from_micros(100);
/// How often meanwhile it looks whether the walk has ended.
const LOOKS: u32 = 4;
/// The walker has work to finish after its walk, such as a sweep.
const AFTERMATH: Duration = Duration::from_micros(150);
/// For this many times that limit afterwards no other walk may ask, so that cycles run back to back starve nobody.
const RESPITE: u32 = 2;

/// Relaxed throughout, and hidden from loom: it only decides who sleeps, and for how long.
pub(crate) struct Courtesy {
    origin: Instant,
    /// When a walk last asked, in nanoseconds from `origin`, and how many it asked.
    asked_at: AtomicU64,
    asked: AtomicUsize,
    /// Those who count as blocked, and will soon want a core.
    making_way: AtomicUsize,
    /// When a walk last closed while there were any.
    closed_at: AtomicU64,
}

impl Courtesy {
    pub(crate) fn new() -> Self {
        Self {
            origin: Instant::now(),
            asked_at: 0.into(),
            asked: 0.into(),
            making_way: 0.into(),
            closed_at: 0.into(),
        }
    }

    fn limit(&self) -> Duration {
        SHORT_WALK + TURN * self.asked.load(Relaxed) as u32
    }

    fn deadline(&self) -> Duration {
        Duration::from_nanos(self.asked_at.load(Relaxed)) + self.limit()
    }

    /// Says whether the open walk may ask this many.
    fn may_ask(&self, count: usize) -> bool {
        let now = self.origin.elapsed();
        let may = IS_MODEL
            || self.asked.load(Relaxed) == 0
            || now >= self.deadline() + RESPITE * self.limit();
        if may {
            self.asked.store(count, Relaxed);
            self.asked_at.store(now.as_nanos() as u64, Relaxed);
        }
        may
    }

    /// Says whether the walk that is opening asks all `carriers`.
    pub(crate) fn asks_crowd(&self, carriers: &[Arc<CarrierRecord>]) -> bool {
        if IS_MODEL || carriers.len() <= 2 {
            return false;
        }
        let running = carriers.iter().filter(|it| !it.load_word().any(BLOCKED)).count();
        let crowd = running + self.making_way.load(Relaxed);
        crowd > 2 && crowd.div_ceil(2) > cores() && self.may_ask(crowd)
    }

    /// Asks those of `late` that still owe the open walk an answer, and says whether they will make way.
    pub(crate) fn ask(&self, late: &[Arc<CarrierRecord>]) -> bool {
        let may_ask = self.may_ask(late.len());
        for carrier in late.iter().filter(|_| may_ask) {
            let ask = |word| (word & REQUESTED != 0).then_some(word | MAKE_WAY);
            let _has_answered = carrier.word.fetch_update(Relaxed, Relaxed, ask);
        }
        may_ask
    }

    /// For a forked child, which has none of their threads.
    pub(crate) fn forget_sleepers(&self) {
        self.making_way.store(0, Relaxed);
    }

    pub(crate) fn note_closing(&self) {
        if self.making_way.load(Relaxed) > 0 {
            self.closed_at.store(self.origin.elapsed().as_nanos() as u64, Relaxed);
        }
    }

    /// The caller is the thread of `carrier`, and is blocked, so that later walks go on without it.
    pub(crate) fn make_way(&self, carrier: &CarrierRecord) {
        self.making_way.fetch_add(1, Relaxed);
        // It may sleep through to a later walk that asks too.
        while !IS_MODEL
            && carrier.load_word().any(MAKE_WAY)
            && self.origin.elapsed() < self.deadline()
        {
            std::thread::sleep(self.limit() / LOOKS);
        }
        if !IS_MODEL
            && self.origin.elapsed()
                < Duration::from_nanos(self.closed_at.load(Relaxed)) + AFTERMATH
        {
            std::thread::sleep(AFTERMATH);
        }
        self.making_way.fetch_sub(1, Relaxed);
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
    use crate::{CarrierId, Registry};
    use std::thread;

    /// So many that their limit, and the respite after it, outlast any test.
    const MULTITUDE: usize = 100_000_000;

    fn carriers(words: impl IntoIterator<Item = u64>) -> Vec<Arc<CarrierRecord>> {
        let registry = Registry::new();
        let carrier = |word| {
            let record = CarrierRecord::new(CarrierId(0), &registry);
            record.word.store(word, Relaxed);
            record
        };
        words.into_iter().map(carrier).collect()
    }

    fn after_asking(count: usize) -> Courtesy {
        let courtesy = Courtesy::new();
        assert!(courtesy.may_ask(count));
        courtesy
    }

    #[test]
    fn limit_is_a_short_walk_and_a_turn_each() {
        assert_eq!(after_asking(12).limit(), Duration::from_millis(2));
    }

    #[test]
    #[cfg(unix)] // Elsewhere an `Instant` cannot precede the boot.
    fn no_walk_asks_during_the_respite() {
        let may_ask_after = |limits| {
            let mut courtesy = after_asking(MULTITUDE);
            courtesy.origin -= courtesy.limit().mul_f64(limits);
            courtesy.may_ask(1)
        };
        assert!(!may_ask_after(2.5));
        assert!(may_ask_after(3.01));
    }

    #[test]
    fn only_those_who_owe_an_answer_are_asked() {
        let (courtesy, late) = (Courtesy::new(), carriers([REQUESTED, 0]));
        assert!(courtesy.ask(&late));
        assert_eq!([late[0].load_word().0, late[1].load_word().0], [REQUESTED | MAKE_WAY, 0]);

        let late = carriers([REQUESTED]);
        assert!(!after_asking(MULTITUDE).ask(&late));
        assert_eq!(late[0].load_word().0, REQUESTED);
    }

    #[test]
    fn crowd_is_over_two_that_want_each_core() {
        let is_crowd = |running, sleepers, blocked| {
            let courtesy = Courtesy::new();
            courtesy.making_way.store(sleepers, Relaxed);
            courtesy.asks_crowd(&carriers([vec![0; running], vec![BLOCKED; blocked]].concat()))
        };
        let full = 2 * usize::from(thread::available_parallelism().unwrap());
        assert!(!is_crowd(full, 0, 5));
        assert!(is_crowd(full + 1, 0, 0));
        assert!(is_crowd(full, 1, 1));
    }

    #[test]
    fn carrier_runs_on_at_the_limit_though_the_walk_is_open() {
        let courtesy = after_asking(12);
        courtesy.make_way(&carriers([MAKE_WAY])[0]);
        assert!(courtesy.origin.elapsed() >= courtesy.deadline());
        assert_eq!(courtesy.making_way.load(Relaxed), 0);
    }

    #[test]
    fn carrier_runs_on_before_the_limit_once_the_walk_has_closed() {
        let courtesy = after_asking(MULTITUDE);
        courtesy.make_way(&carriers([0])[0]);
        assert!(courtesy.origin.elapsed() < courtesy.deadline());
    }
}
