//! A carrier's side of a walk: answering, blocking and waking.
//!
//! A carrier copies out its own frames and goes on. Unless it is asked to [make way](super::make_way),
//! it never waits for another carrier. It never runs the visitor.

use super::pause::PauseKind;
use super::record::{Activity, CarrierRecord};
use super::report::{Report, StackInfo, StackState};
use super::word::CarrierState;
use crate::addr::StackAddr;
use crate::id::Epoch;
use crate::stack::Slot;
use crate::sys::{SignalStack, keeping_errno};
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
        arch::with_registers_on_stack(|sp| {
            // An alternate stack may be a local of this one, with live frames on its far side.
            if self.is_running_at(sp) && SignalStack::of_caller(sp).is_none() {
                self.set_activity(Activity::Waiting);
                self.top().leave_at(sp);
                self.serve_walk();
                self.set_activity(Activity::Running);
            }
        });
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

    /// From here until it wakes, walkers read this thread's stacks, as the top was last left.
    #[inline(never)]
    pub(crate) fn block(&self) {
        self.set_activity(Activity::Waiting);
        self.forget_loaded();
        let word = self.word.load();
        if word.owes_answer() || !self.word.answer(word, true) {
            self.answer(Then::Block);
        }
    }

    #[inline(never)]
    pub(crate) fn wake(&self, activity: Activity) {
        self.unblock();
        self.blocked_scope.set(StackAddr(0));
        self.set_activity(activity);
    }

    /// Pays any handshake that is owed. A stopped world turns `RunOn` into `Block`, as does making way.
    #[cold]
    fn answer(&self, wish: Then) -> Then {
        self.forget_loaded();
        loop {
            let word = self.word.load();
            let began =
                word.owes_answer().then(|| keeping_errno(|| self.deliver_chain(word.epoch())));
            let then = if word.is_stopped() || word.is_making_way() { Then::Block } else { wish };
            if self.word.answer(word, then == Then::Block) {
                if let Some(began) = began.filter(|_| !word.is_stopped()) {
                    self.report_pause(word, PauseKind::Handshake, began);
                }
                return then;
            }
        }
    }

    /// Gives when it began.
    fn deliver_chain(&self, epoch: Epoch) -> Instant {
        let (began, carriers) = (Instant::now(), &self.registry.shared.carriers);
        if let Some(search) = carriers.search(epoch) {
            let mut reports = Vec::new();
            // SAFETY: the chain is this thread's own, and its stack pointer is published.
            unsafe { self.report_chain(epoch, &search, &mut reports) };
            carriers.deliver(epoch, reports);
        }
        began
    }

    fn unblock(&self) {
        if let Err(word) = self.word.try_unblock() {
            self.unblock_later(word);
        }
        if self.owes_edit.replace(false) {
            plant!(WakeWithoutDiverting => return);
            // SAFETY: this is its thread.
            unsafe { self.edit_chain() };
        }
    }

    /// # Safety
    /// The caller is this carrier's thread, and is not changing the chain. A walker that has it too makes the same stores.
    #[cold]
    pub(crate) unsafe fn edit_chain(&self) {
        if let Some(editor) = self.registry.editor() {
            // SAFETY: the chain is this thread's.
            keeping_errno(|| unsafe {
                self.top().chain().for_each(|slot| editor.edit_mounted(slot))
            });
        }
    }

    #[cold]
    fn unblock_later(&self, mut word: CarrierState) {
        let carriers = &self.registry.shared.carriers;
        while word.is_dormant() {
            carriers.end_dormancy(self);
            let Err(now) = self.word.try_unblock() else { return };
            word = now;
        }
        let began = Instant::now();
        let kind = if word.is_stopped() {
            PauseKind::Stop
        } else if word.is_making_way() {
            carriers.make_way.sleep(self);
            plant!(MakeWayForGood => return);
            PauseKind::Courtesy
        } else {
            PauseKind::Claim
        };
        carriers.unblock_when_released(self);
        self.report_pause(word, kind, began);
    }

    /// Reports a pause that ends now, if the walk that `word` announces is timed.
    pub(crate) fn report_pause(&self, word: CarrierState, kind: PauseKind, began: Instant) {
        if word.reports_pauses() {
            keeping_errno(|| self.registry.report_pause(self.id, kind, began));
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
        let is_own = || self.registry.record_of_thread().is_some_and(|it| std::ptr::eq(it, self));
        let editor = self.registry.editor();
        let defers = editor.is_some_and(|it| it.defers() && !is_own());
        if defers {
            self.owes_edit.set(true);
        }
        // SAFETY: the thread is ours or is held, as `unseen_stacks` requires.
        for (slot, mut stack) in unsafe { self.unseen_stacks(epoch) } {
            let mut found = Findings::default();
            stack.diverts_itself = defers;
            // SAFETY: the chain is ours, and each stack older than the top published its pointer when
            // it mounted the next.
            unsafe {
                editor.filter(|_| !defers).inspect(|it| it.edit_mounted(slot));
                stack.divertible =
                    search.examine(slot, &mut found) && !editor.is_some_and(|it| it.is_signed());
            }
            plant!(MissMountInProgress => found.frames.retain(|_| self.activity() != Activity::Mounting));
            plant!(SkipCarriersOwnStack => if stack.depth == 0 && !std::ptr::eq(slot, self.top()) { continue });
            out.push(Report { stack, found });
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::registry::current_record;

    #[test]
    fn safepoint_does_not_wake_a_blocked_carrier() {
        let reach = || {
            let record = current_record().unwrap();
            record.reach_safepoint();
            record.activity()
        };
        assert_eq!(
            crate::Registry::new().attach(|carrier| carrier.blocking(reach)).unwrap(),
            Activity::Waiting
        );
    }
}
