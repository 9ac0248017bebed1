//! A carrier's side of a walk: answering, blocking and waking.
//!
//! A carrier copies out its own frames and goes on. Unless it is asked to [make way](super::make_way),
//! it never waits for another carrier. It never runs the visitor.

use super::pause::PauseKind;
use super::record::{Activity, CarrierRecord};
use super::report::{Report, StackInfo, StackState};
use super::word::{BLOCKED, CLAIMED, CarrierWord, MAKE_WAY, REQUESTED, STOP, TIMED};
use crate::addr::StackAddr;
use crate::id::Epoch;
use crate::stack::Slot;
use crate::sync::Ordering::{AcqRel, Acquire, Relaxed};
use crate::unwind::{Findings, Search};
use crate::{arch, plant};
use std::time::Instant;

/// What a carrier does once it has answered.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Then {
    RunOn,
    Block,
}

impl CarrierRecord {
    /// Publishes this thread's frames, with the caller's registers, and answers.
    #[cold]
    #[inline(never)]
    pub(crate) fn reach_safepoint(&self) {
        if self.is_running_here() {
            arch::with_registers_on_stack(|sp| {
                self.set_activity(Activity::Waiting);
                self.top().leave_at(sp);
                self.serve_walk();
                self.set_activity(Activity::Running);
            });
        }
    }

    /// Answers the open walk and, if that walk stops the world, waits it out. The caller is this
    /// carrier's thread, has published its stack pointer, and is not `Running`.
    #[cold]
    #[inline(never)]
    pub(crate) fn serve_walk(&self) {
        if self.answer(Then::RunOn) == Then::Block {
            self.unblock();
        }
    }

    /// From here until it wakes, walkers read this thread's stacks above `sp`.
    #[inline(never)]
    pub(crate) fn enter_blocked_region(&self, sp: StackAddr) {
        self.set_activity(Activity::Waiting);
        self.top().leave_at(sp);
        self.answer(Then::Block);
    }

    /// The same, with the stack pointer that the top was last left with.
    pub(crate) fn block(&self) {
        self.set_activity(Activity::Waiting);
        self.answer(Then::Block);
    }

    #[inline(never)]
    pub(crate) fn wake(&self, activity: Activity) {
        self.unblock();
        self.set_activity(activity);
    }

    /// Pays any handshake that is owed. A stopped world turns `RunOn` into `Block`, as does making way.
    fn answer(&self, wish: Then) -> Then {
        loop {
            let word = self.load_word();
            let began = word.any(REQUESTED).then(Instant::now);
            let carriers = &self.registry.shared.carriers;
            if word.any(REQUESTED)
                && let Some(search) = carriers.search(word.epoch())
            {
                let mut reports = Vec::new();
                // SAFETY: the chain is this thread's own, and its stack pointer is published.
                unsafe { self.report_chain(word.epoch(), &search, &mut reports) };
                carriers.deliver(word.epoch(), reports);
            }
            let then = if word.any(STOP | MAKE_WAY) { Then::Block } else { wish };
            let next = word.without(REQUESTED).with(if then == Then::Block { BLOCKED } else { 0 });
            // One step, so that a walk waits for no blocked carrier, and an answer to an abandoned
            // walk cannot pass for one to the next. Pairs with the Acquire in `load_word` and in
            // `CarrierList::open`: the walker sees our reports, our dirty bits and our frames.
            if self.word.compare_exchange(word.0, next.0, AcqRel, Relaxed).is_ok() {
                if let Some(began) = began.filter(|_| !word.any(STOP)) {
                    self.report_pause(word, PauseKind::Handshake, began);
                }
                return then;
            }
        }
    }

    fn unblock(&self) {
        // Pairs with the Releases in `CarrierList::open` and `CarrierList::close`: the walker's reads of our
        // stacks are over, and we see every retirement before its walk.
        if let Err(word) = self.word.fetch_update(Acquire, Relaxed, |word| {
            (word & (CLAIMED | STOP | MAKE_WAY) == 0).then_some(word & !BLOCKED)
        }) {
            self.unblock_later(CarrierWord(word));
        }
    }

    #[cold]
    fn unblock_later(&self, word: CarrierWord) {
        let (carriers, began) = (&self.registry.shared.carriers, Instant::now());
        let kind = if word.any(STOP) {
            PauseKind::Stop
        } else if word.any(MAKE_WAY) {
            carriers.courtesy.make_way(self);
            plant!(MakeWayForGood => return);
            PauseKind::Courtesy
        } else {
            PauseKind::Claim
        };
        carriers.unblock_when_released(self);
        self.report_pause(word, kind, began);
    }

    /// Reports a pause that ends now, if the walk that `word` announces is timed.
    pub(crate) fn report_pause(&self, word: CarrierWord, kind: PauseKind, began: Instant) {
        if word.any(TIMED) {
            self.registry.report_pause(self.id, kind, began);
        }
    }

    /// The stacks of this carrier's chain that walk `epoch` has yet to see, youngest first. Each
    /// counts as seen once it has been yielded.
    ///
    /// # Safety
    /// The caller is this carrier's thread, or holds that thread blocked or suspended.
    pub(crate) unsafe fn unseen_stacks(
        &self,
        epoch: Epoch,
    ) -> impl Iterator<Item = (&Slot, StackInfo)> {
        // SAFETY: only its own thread changes a chain, and that is us or is held.
        let chain = unsafe { self.top().chain() };
        let top_depth = chain.clone().count() - 1;
        let top_state = match self.activity() {
            Activity::Mounting => StackState::Mounting,
            Activity::Unmounting => StackState::Unmounting,
            Activity::Running | Activity::Waiting => StackState::Mounted,
        };
        chain.zip((0..=top_depth).rev()).filter(move |(slot, _)| slot.first_sight(epoch)).map(
            move |(slot, depth)| {
                let state = match depth {
                    0 => StackState::Native,
                    _ if depth == top_depth => top_state,
                    _ => StackState::Mounted,
                };
                (slot, StackInfo::new(slot.own_word().id(), state, Some(self.id), depth))
            },
        )
    }

    /// Copies out the frames of those stacks.
    ///
    /// # Safety
    /// As for `unseen_stacks`, and the top stack's pointer is published.
    pub(crate) unsafe fn report_chain(&self, epoch: Epoch, search: &Search, out: &mut Vec<Report>) {
        // SAFETY: the thread is ours or is held, as `unseen_stacks` requires.
        for (slot, mut stack) in unsafe { self.unseen_stacks(epoch) } {
            let mut found = Findings::default();
            // SAFETY: the chain is ours, and each stack beneath the top published its pointer when
            // it mounted the next.
            unsafe {
                self.registry.shared.diversions.apply_to_mounted(slot);
                stack.divertible = search.examine(slot, &mut found);
            }
            plant!(MissMountInProgress => found.frames.retain(|_| self.activity() != Activity::Mounting));
            plant!(SkipCarrierBeneath => if stack.depth == 0 && !std::ptr::eq(slot, self.top()) { continue });
            out.push(Report { stack, found });
        }
    }
}
