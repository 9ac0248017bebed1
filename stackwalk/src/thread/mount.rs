//! Mounting and unmounting.
//!
//! Outside a walk these are plain loads and stores. That is enough because a walker claims parked
//! stacks only after every carrier has answered it, and a carrier that has answered sees `BARRIER`
//! and claims too.

use super::carrier::Carrier;
use super::running::Running;
use super::switch::Outgoing;
use crate::addr::StackAddr;
use crate::error::corrupt;
use crate::plant;
use crate::planted::step;
use crate::registry::CarrierState;
use crate::registry::PauseKind;
use crate::registry::{Activity, CarrierRecord};
use crate::registry::{Report, StackInfo, StackState};
use crate::stack::{Slot, Stack, StackWord};
use crate::sys::keeping_errno;
use crate::unwind::Findings;
use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};
use std::time::Instant;

pub(super) const FLOOR_CANNOT_SUSPEND: &str =
    "a coroutine cannot suspend from inside an `attach` to another registry, or on a foreign fiber";

/// A stack on this carrier's chain. Dropping it, as a panic does, is [`finish`](Self::finish).
#[must_use = "call `unmount` or `finish` once the switch has come back"]
pub struct Mounted<'a> {
    record: &'a CarrierRecord,
    /// It is the top of the chain, so the switch need not carry a pointer to it.
    _stack: PhantomData<&'a mut Stack>,
    /// It belongs to the thread that mounted.
    _carrier: Carrier,
}

impl Carrier {
    /// Puts `stack` on top of this carrier's chain, just before a switch to it. It is a safepoint.
    ///
    /// # Safety
    /// - The caller now switches to `stack`, which comes back to this frame, on this thread. It does
    ///   so by ending; through [`suspending`](Self::suspending), whose closure does nothing but
    ///   switch; or as [`Mounted::unmount_at`] describes.
    /// - The result is then consumed or dropped, before anything else is mounted or unmounted.
    /// - If `stack` [switches](crate::Registry::before_switch) to another, it is that one which comes back.
    /// - Frames on `stack` run only between those two points, and not after they are discarded.
    ///
    /// # Panics
    /// Unless the caller is [running in](Self::is_running_in) the registry of `stack`.
    #[inline(always)]
    pub unsafe fn mount(self, stack: &mut Stack) -> Mounted<'_> {
        let running = Running::here().unwrap_or_else(super::refuse);
        // In no closure, whose frame would return with the registers that are spilled here (rule 15).
        // SAFETY: the contracts are the same.
        unsafe { running.mount(stack) }.unwrap_or_else(super::refuse)
    }
}

impl Stack {
    /// Whether a carrier has it. That may have changed by now, unless the caller has sole use of the handle.
    #[inline]
    pub fn is_mounted(&self) -> bool {
        self.slot().own_word().is_mounted()
    }
}

impl<'a> Mounted<'a> {
    /// # Safety
    /// As for [`Carrier::mount`]. The caller runs as `record`, and holds the handle of `slot`, which is of its registry.
    #[inline(always)]
    pub(super) unsafe fn new(record: &'a CarrierRecord, slot: &Slot) -> Self {
        let parent = record.top();
        record.set_activity(Activity::Mounting);
        step!(MountBegun);
        // SAFETY: the top of the chain is this thread's.
        unsafe { parent.leave_here() };
        record.take_on(parent, slot);
        plant!(MissMountInProgress => crate::planted::linger(record));
        record.set_activity(Activity::Running);
        step!(MountEnded);
        Mounted { record, _stack: PhantomData, _carrier: Carrier::assume_attached() }
    }

    /// Whether the stack has come back through [`suspending`](Carrier::suspending), since this was last asked. If
    /// not, nobody knows where its frames end, unless the switch says so.
    #[inline]
    pub fn has_suspended(&self) -> bool {
        self.record.top().take_suspension()
    }

    /// The stack has suspended itself: park it. It is a safepoint.
    #[inline(always)]
    pub fn unmount(self) {
        let record = ManuallyDrop::new(self).record;
        let slot = record.switched_back();
        if record.word.load().wants_safepoint() {
            record.serve_walk_while_unmounting();
        }
        record.pop(slot, slot.own_word().parked());
    }

    /// As [`unmount`](Self::unmount), for a switch that leaves its registers on the stack and tells
    /// the resumer where, as Boost.Context's does. The stack then need not call
    /// [`suspending`](Carrier::suspending).
    ///
    /// # Safety
    /// `sp` is the stack pointer that the switch saved, and every callee-saved register that the stack
    /// was left with lies at or above it.
    #[inline(always)]
    pub unsafe fn unmount_at(self, sp: StackAddr) {
        self.record.top().leave_at(sp);
        self.unmount();
    }

    /// The stack's last frame has gone. Its handle can serve a new coroutine.
    #[inline(always)]
    pub fn finish(self) {
        drop(self);
    }
}

impl Drop for Mounted<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.record.finish_top(self.record.switched_back());
    }
}

impl CarrierRecord {
    /// Puts a stack whose handle the caller holds on the chain. The carrier is `Mounting`, and has said
    /// where `parent`, its top, was left.
    #[inline(always)]
    pub(super) fn take_on(&self, parent: &Slot, slot: &Slot) {
        let word = self.word.load();
        step!(MountDecided);
        if word.is_walk_open() {
            self.mount_during_walk(slot, word);
        } else {
            // The last walk's claims ended before `BARRIER` was cleared, and the next one makes
            // none until we have answered it.
            let stack = slot.own_word();
            slot.publish(if stack.is_dirty() { stack } else { self.soil(slot) }.mounted());
            self.push(parent, slot);
        }
    }

    /// Readies a clean stack to run, and gives its word.
    #[cold]
    #[inline(never)]
    fn soil(&self, slot: &Slot) -> StackWord {
        keeping_errno(|| self.divert_incoming(slot));
        self.stacks().mark_dirty(slot.own_word())
    }

    /// The caller owns the stack, which is about to be mounted (rule 20).
    fn divert_incoming(&self, slot: &Slot) {
        plant!(MountWithoutDiverting => return);
        // SAFETY: it is ours, and has no anchors unless it is parked.
        self.registry.editor().inspect(|it| unsafe { it.edit_incoming(slot) });
    }

    /// Takes the top off the chain. The carrier is `Unmounting`, and has said where a top that parks was
    /// left.
    pub(super) fn release_top(&self, outgoing: Outgoing) {
        let slot = self.top();
        plant!(EndOutgoingStack => return self.finish_top(slot));
        match outgoing {
            Outgoing::Parks => {
                if self.word.load().wants_safepoint() {
                    self.serve_walk();
                }
                self.pop(slot, slot.own_word().parked());
            }
            Outgoing::Ends => self.finish_top(slot),
        }
    }

    #[inline(always)]
    fn finish_top(&self, slot: &Slot) {
        slot.forget_frames();
        // It stays dirty, so the next cycle gives up its summary (rule 9).
        self.pop(slot, slot.own_word().finished());
    }

    #[inline(always)]
    fn push(&self, parent: &Slot, slot: &Slot) {
        step!(MountPublished);
        slot.set_parent(parent);
        self.set_top(slot);
        self.depth.update(|depth| depth + 1);
        step!(MountLinked);
    }

    /// The stack that has just switched back. Until it is popped, a signal finds this thread off the
    /// top of its chain, and is declined (rule 10). If the two stacks touch, it copies both whole.
    #[inline(always)]
    fn switched_back(&self) -> &Slot {
        step!(SwitchedBack);
        if self.activity() != Activity::Running {
            corrupt(format_args!("a coroutine suspended while its carrier was blocked"));
        } else if self.is_on_floor() {
            corrupt(format_args!("{FLOOR_CANNOT_SUSPEND}"));
        }
        self.top()
    }

    #[inline(always)]
    fn pop(&self, slot: &Slot, word: StackWord) {
        step!(UnmountDecided);
        let parent = slot.parent();
        slot.publish(word);
        step!(UnmountPublished);
        // The partner of both fences is a signal handler on this thread. One that finds the stack off
        // the chain must not find its word saying mounted, or a walk would see it nowhere.
        compiler_fence(SeqCst);
        self.set_top(parent);
        compiler_fence(SeqCst);
        self.depth.update(|depth| depth - 1);
        step!(UnmountUnlinked);
    }

    #[cold]
    #[inline(never)]
    fn serve_walk_while_unmounting(&self) {
        self.set_activity(Activity::Unmounting);
        self.serve_walk();
        self.set_activity(Activity::Running);
    }

    #[cold]
    #[inline(never)]
    fn mount_during_walk(&self, slot: &Slot, word: CarrierState) {
        let mut claim = self.stacks().claim_own(slot);
        step!(MountClaimed);
        // One that is dirty, and that this walk has seen, is as far along as any that is running.
        if !claim.word.is_dirty() || slot.seen() < word.epoch() {
            keeping_errno(|| self.divert_incoming(slot));
        }
        // If we have yet to answer, the handshake below reports this stack with the rest.
        if !word.owes_answer() {
            keeping_errno(|| self.mount_barrier(slot, claim.word, word));
        }
        step!(MountBarrierPassed);
        claim.mark_dirty(self.stacks());
        claim.word = claim.word.mounted();
        drop(claim);
        self.push(self.top(), slot);
        if word.wants_safepoint() {
            self.serve_walk();
        }
    }

    /// The walker passes over a mounted stack, so whoever mounts one that it still needs reports it.
    /// The caller's claim keeps the walker from passing until the report is delivered.
    fn mount_barrier(&self, slot: &Slot, stack: StackWord, word: CarrierState) {
        plant!(DropMountBarrier => return);
        let in_scope = stack.has_frames() && (stack.is_dirty() || word.wants_all_stacks());
        if !(slot.first_sight(word.epoch()) && in_scope) {
            return;
        }
        let began = Instant::now();
        let carriers = &self.registry.shared.carriers;
        let Some(search) = carriers.search(word.epoch()) else { return };
        let mut found = Findings::default();
        // SAFETY: the caller has claimed this parked stack.
        let divertible = unsafe { search.examine(slot, &mut found) };
        let depth = self.depth.get() + 1;
        let stack = StackInfo::new(stack.id(), StackState::Mounting, Some(self.id), depth);
        let stack = StackInfo { divertible, ..stack };
        carriers.deliver(word.epoch(), vec![Report { stack, found }]);
        self.report_pause(word, PauseKind::Barrier, began);
    }
}

impl fmt::Debug for Mounted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mounted").field("carrier", &self.record.id).finish_non_exhaustive()
    }
}
