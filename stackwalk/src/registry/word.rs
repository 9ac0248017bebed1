//! The state word of a carrier: what a walk wants of it, and who owns its stacks now. It changes only here.
//!
//! | bits | set by | cleared by | meaning |
//! | --- | --- | --- | --- |
//! | `REQUESTED` | `announce` | `answer`, `answer_for_suspended` | a handshake is owed |
//! | `STOP` | `announce` | `resume` | block at the next safepoint, and stay blocked |
//! | `YIELD` | `request_yield` | `take_yield_request` | the embedder wants a word at the next safepoint |
//! | `BARRIER` | `announce` | `close` | a walk is open: claim a stack before mounting it |
//! | `BLOCKED` | `join`, `answer` | `try_unblock`, `unblock` | its frames are published and will not change |
//! | `CLAIMED` | `announce` | `release_claim`, `make_dormant` | the walker is reading them: stay blocked |
//! | `DORMANT` | `make_dormant` | `end_dormancy` | it is blocked, and walks are not announced to it |
//! | `MAKE_WAY` | `announce`, `ask_to_make_way` | `unblock` | somebody waits for this walk: sleep a little |
//! | `ALL_STACKS`, `TIMED`, epoch | `announce` | `close` | which walk is open, and of what kind |
//!
//! `close` clears all but `YIELD` and `BLOCKED`.

use crate::id::Epoch;
use crate::sync::AtomicU64;
use crate::sync::Ordering::{AcqRel, Acquire, Relaxed, Release};

const REQUESTED: u64 = 1;
const STOP: u64 = 1 << 1;
const YIELD: u64 = 1 << 2;
const BARRIER: u64 = 1 << 3;
const BLOCKED: u64 = 1 << 4;
const CLAIMED: u64 = 1 << 5;
const ALL_STACKS: u64 = 1 << 6;
const TIMED: u64 = 1 << 7;
const MAKE_WAY: u64 = 1 << 8;
const DORMANT: u64 = 1 << 9;
const EPOCH_SHIFT: u32 = 10;

/// The bits that outlive a walk.
const CARRIERS_OWN: u64 = YIELD | BLOCKED;

/// JIT code should reach a safepoint when the byte at [`Carrier::poll_word`](crate::Carrier::poll_word) has any of
/// these bits.
pub const POLL_MASK: u8 = (REQUESTED | STOP | YIELD) as u8;

/// What a walk asks of the carriers, beside an answer.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Demands {
    pub(crate) stop: bool,
    /// The mount barrier is to report clean stacks too.
    pub(crate) all_stacks: bool,
    pub(crate) report_pauses: bool,
    pub(crate) make_way: bool,
    /// Its visitor needs only the addresses that blocked carriers hold, and not who holds them.
    pub(crate) passes_over_dormant: bool,
}

/// The word at one moment. The default is that of a running carrier, with no walk open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CarrierState(u64);

macro_rules! predicates {
    ($($name:ident: $bits:expr;)*) => {$(
        #[inline]
        pub(crate) fn $name(self) -> bool {
            self.0 & ($bits) != 0
        }
    )*};
}

impl CarrierState {
    predicates! {
        owes_answer: REQUESTED;
        is_stopped: STOP;
        wants_safepoint: REQUESTED | STOP;
        is_walk_open: BARRIER;
        is_blocked: BLOCKED;
        is_dormant: DORMANT;
        wants_all_stacks: ALL_STACKS;
        reports_pauses: TIMED;
        is_making_way: MAKE_WAY;
    }

    /// What every carrier's word says while walk `epoch` is open.
    pub(super) fn announcing(epoch: Epoch, demands: Demands) -> Self {
        let Demands { stop, all_stacks, report_pauses, make_way, .. } = demands;
        let bits =
            [(stop, STOP), (all_stacks, ALL_STACKS), (report_pauses, TIMED), (make_way, MAKE_WAY)];
        Self(
            epoch.0 << EPOCH_SHIFT
                | BARRIER
                | bits.map(|(on, bit)| u64::from(on) * bit).iter().sum::<u64>(),
        )
    }

    pub(super) fn resumed(self) -> Self {
        Self(self.0 & !STOP)
    }

    pub(crate) fn epoch(self) -> Epoch {
        Epoch(self.0 >> EPOCH_SHIFT)
    }
}

/// What announcing a walk has made of a carrier.
#[must_use]
pub(super) enum Announced {
    /// It is blocked, and stays so until `release_claim`.
    Claimed,
    OwesAnswer,
}

#[derive(Default)]
pub(crate) struct CarrierWord(AtomicU64);

impl CarrierWord {
    #[inline]
    pub(crate) fn load(&self) -> CarrierState {
        // Pairs with the Releases in `announce` and `close`; and, when a walker is the one loading, with the AcqRel
        // in `answer`.
        CarrierState(self.0.load(Acquire))
    }

    /// It has no frames yet, so it owes the open walk no handshake (rule 8).
    pub(super) fn join(&self, announcement: CarrierState) {
        // Pairs with the Acquire in `load`, for a walker that has yet to notice the answer which this record gave
        // before it last left.
        self.0.store(announcement.0 | BLOCKED, Release);
    }

    pub(super) fn announce(&self, announcement: CarrierState) -> Announced {
        // Release, paired with the Acquire in `load`: a carrier that learns of this walk sees every retirement before
        // it. Acquire, paired with the AcqRel in `answer`: we see the frames that a blocked one has published.
        let (Ok(before) | Err(before)) = self.0.fetch_update(AcqRel, Relaxed, |word| {
            let demand = if word & BLOCKED != 0 { CLAIMED } else { REQUESTED };
            Some(announcement.0 | word & CARRIERS_OWN | demand)
        });
        if before & BLOCKED != 0 { Announced::Claimed } else { Announced::OwesAnswer }
    }

    pub(super) fn release_claim(&self) {
        // Pairs with the Acquire in `try_unblock`: our reads end before it runs on.
        self.0.fetch_and(!CLAIMED, Release);
    }

    /// In place of `release_claim`.
    pub(super) fn make_dormant(&self) {
        // Release: as in `release_claim`.
        let _ = self.0.fetch_update(Release, Relaxed, |word| Some(word & CARRIERS_OWN | DORMANT));
    }

    /// Leaves it blocked, and as having answered `announcement`. Says whether it was dormant.
    pub(super) fn end_dormancy(&self, announcement: CarrierState) -> bool {
        let end = |word| (word & DORMANT != 0).then_some(announcement.0 | word & CARRIERS_OWN);
        // The carrier that does this itself has seen, through the wake list's lock, every retirement before that walk. When
        // a walker does it, this pairs with the Acquire in `try_unblock`: it sees the walks that have passed over it.
        self.0.fetch_update(Release, Relaxed, end).is_ok()
    }

    /// Answers and perhaps blocks, unless the word has changed since it was `seen`. It is one step, so that a walk
    /// waits for no blocked carrier, and an answer to an abandoned walk cannot pass for one to the next.
    pub(super) fn answer(&self, seen: CarrierState, blocks: bool) -> bool {
        let next = seen.0 & !REQUESTED | if blocks { BLOCKED } else { 0 };
        // Pairs with the Acquire in `load` and in `announce`: the walker sees our reports, our dirty bits and our
        // frames.
        self.0.compare_exchange(seen.0, next, AcqRel, Relaxed).is_ok()
    }

    /// The walker answers for a carrier whose thread it has suspended.
    pub(crate) fn answer_for_suspended(&self) {
        // Relaxed: suspending has shown the walker the carrier's dirty bits, and resuming shows the carrier this and
        // every retirement before the walk.
        self.0.fetch_and(!REQUESTED, Relaxed);
    }

    /// Fails if a walk holds the carrier, has made it dormant, or wants it to make way.
    #[inline]
    pub(super) fn try_unblock(&self) -> Result<(), CarrierState> {
        const KEPT: u64 = CLAIMED | STOP | DORMANT | MAKE_WAY;
        let unblock = |word| (word & KEPT == 0).then_some(word & !BLOCKED);
        // Pairs with the Releases in `announce`, `release_claim`, `make_dormant`, `end_dormancy`, `resume` and `close`: the
        // walker's use of our stacks is over, and we see every retirement before its walk.
        self.0.fetch_update(Acquire, Relaxed, unblock).map(drop).map_err(CarrierState)
    }

    /// The caller holds the list of carriers, and the world is not stopped.
    pub(super) fn unblock(&self) {
        // Relaxed: a walker holds that lock for each of its steps, which orders them against this.
        self.0.fetch_and(!(BLOCKED | MAKE_WAY), Relaxed);
    }

    /// Does nothing to one that has answered.
    pub(super) fn ask_to_make_way(&self) {
        let ask = |word| (word & REQUESTED != 0).then_some(word | MAKE_WAY);
        // Relaxed: it only decides who sleeps.
        let _has_answered = self.0.fetch_update(Relaxed, Relaxed, ask);
    }

    pub(super) fn resume(&self) {
        // Pairs with the Acquire in `try_unblock`: what was written to its stacks is there when it runs on.
        self.0.fetch_and(!STOP, Release);
    }

    pub(super) fn close(&self) {
        // Pairs with the Acquire in `load` and `try_unblock`: all the walker's claims have ended before a carrier
        // mounts without one.
        self.0.fetch_and(CARRIERS_OWN, Release);
    }

    pub(crate) fn request_yield(&self) {
        // Relaxed: the request carries no data.
        self.0.fetch_or(YIELD, Relaxed);
    }

    #[inline]
    pub(crate) fn take_yield_request(&self) -> bool {
        // Relaxed: as above.
        self.0.load(Relaxed) & YIELD != 0 && self.0.fetch_and(!YIELD, Relaxed) & YIELD != 0
    }

    /// For a planted bug.
    #[cfg(feature = "planted-bugs")]
    pub(crate) fn block_unawares(&self) {
        self.0.fetch_or(BLOCKED, Release);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn each_step_changes_only_its_own_bits() {
        let announcement = CarrierState(7 << EPOCH_SHIFT | BARRIER);
        for before in (0..2 << EPOCH_SHIFT).map(CarrierState) {
            let after = |step: &dyn Fn(&CarrierWord)| {
                let word = CarrierWord(AtomicU64::new(before.0));
                step(&word);
                word.load().0
            };
            let (all, own) = (before.0, before.0 & (YIELD | BLOCKED));
            assert_eq!(after(&CarrierWord::resume), all & !STOP);
            assert_eq!(after(&CarrierWord::make_dormant), own | DORMANT);
            assert_eq!(
                after(&|it| assert_eq!(it.end_dormancy(announcement), before.is_dormant())),
                if before.is_dormant() { own | announcement.0 } else { all }
            );
            assert_eq!(
                after(&CarrierWord::ask_to_make_way),
                if before.owes_answer() { all | MAKE_WAY } else { all }
            );
            assert_eq!(after(&|it| assert!(it.answer(before, true))), all & !REQUESTED | BLOCKED);
        }
    }

    #[test]
    fn each_flag_has_a_bit_of_its_own_and_any_that_holds_a_carrier_keeps_it_blocked() {
        let holding = [CLAIMED, STOP, DORMANT, MAKE_WAY];
        let others = [REQUESTED, YIELD, BARRIER, BLOCKED, ALL_STACKS, TIMED];
        assert_eq!(holding.iter().chain(&others).sum::<u64>(), (1 << EPOCH_SHIFT) - 1);
        assert_eq!(POLL_MASK, 0b111, "machine code tests these");
        let wakes = |flag| CarrierWord(AtomicU64::new(BLOCKED | flag)).try_unblock().is_ok();
        assert_eq!((holding.map(wakes), others.map(wakes)), ([false; 4], [true; 6]));
    }
}
