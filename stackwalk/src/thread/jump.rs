//! Putting a thread back as it was, after a jump such as `longjmp` has skipped the ends of some scopes.
//!
//! Their memory is lost, so the records keep what it takes to undo each *entry* into a registry from outside it: the
//! [`Attachment`] that ends idleness, and each [`Reentry`] since. A thread's entries nest, so an entry's depth says
//! whether it is younger than a scope. Only on a thread's own stack can a jump cross from one registry to another.

use super::blocking::blocking;
use super::membership::Membership;
use crate::addr::StackAddr;
use crate::arch;
use crate::error::Error;
use crate::registry::{Activity, Attachment, CarrierRecord, Reentry};
use crate::registry::{current_record, memberships, set_current_record};
use crate::stack::Anchor;
use std::ptr;

const ELSEWHERE: Error = Error::Misuse("the scope is of another stack, or a mount is still open");

/// How many entries this thread has made, and not ended.
pub(super) fn entry_depth() -> usize {
    let entries = |it: &CarrierRecord| {
        usize::from(it.attachment.get().is_some()) + it.reentries.borrow().len()
    };
    memberships().map(entries).sum()
}

impl CarrierRecord {
    /// Whether its thread runs on the top of its chain, at `sp`. One that has jumped out of a blocked scope is woken.
    #[inline]
    pub(super) fn runs_or_has_jumped_to(&self, sp: StackAddr) -> bool {
        self.is_running_at(sp) || self.wake_if_jumped_to(sp)
    }

    #[cold]
    fn wake_if_jumped_to(&self, sp: StackAddr) -> bool {
        let (scope, bounds) = (self.blocked_scope.get(), self.top().bounds.get());
        scope != StackAddr(0)
            && bounds.contains(scope)
            && scope < sp
            && bounds.contains(sp)
            && self.rejoin().is_ok()
    }

    /// Has this thread run on the top of this chain again, though a jump has left it blocked there. It is the current record.
    #[inline(always)]
    pub(super) fn rejoin(&self) -> Result<(), Error> {
        let sp = arch::stack_pointer();
        if !self.is_running_at(sp) {
            self.check_can_rejoin(sp)?;
            self.wake(Activity::Running);
        }
        Ok(())
    }

    /// The same at the end of a scope, though the jump may also have left it in other registries. As the scope began, the
    /// thread had made `depth` entries, and `anchor` was the youngest.
    #[inline(always)]
    pub(super) fn rejoin_scope(&self, depth: usize, anchor: *const Anchor) -> Result<(), Error> {
        if !self.is_current() || memberships().any(|it| self.has_jumped_out_of(it, depth)) {
            return self.rejoin_after_entries(depth, anchor);
        }
        self.rejoin()?;
        self.top().youngest_anchor.set(anchor);
        Ok(())
    }

    #[inline(always)]
    fn check_can_rejoin(&self, sp: StackAddr) -> Result<(), Error> {
        if !self.top().bounds.get().contains(sp) && !self.top_bounds_towards(sp).contains(sp) {
            return Err(ELSEWHERE);
        }
        self.check_can_wake()
    }

    #[cold]
    fn rejoin_after_entries(&self, depth: usize, anchor: *const Anchor) -> Result<(), Error> {
        let is_skipped = |it: &&Self| self.has_jumped_out_of(it, depth);
        let other = current_record().filter(|&it| !ptr::eq(it, self));
        if other.is_some_and(|it| !is_skipped(&it)) {
            return Err(ELSEWHERE);
        }
        (memberships().filter(is_skipped))
            .filter(|it| it.activity() != Activity::Running)
            .try_for_each(Self::check_can_wake)?;
        let mut ended = None;
        if !self.is_current() {
            self.check_can_rejoin(arch::stack_pointer())?;
            // Before any wait, since the thread may be running there, with anchors whose frames have gone.
            ended = other.and_then(|it| self.undo_entries(it, depth));
            set_current_record(self);
        }
        self.rejoin()?;
        self.top().youngest_anchor.set(anchor);
        // Each of the rest may wait for a stopped world (rule 7).
        blocking(|| {
            // Only now, since a destructor may attach, and must find no dead anchor.
            drop(ended);
            while let Some(skipped) = memberships().find(is_skipped) {
                drop(self.undo_entries(skipped, depth));
            }
        });
        Ok(())
    }

    /// Whether `record`, which may be this one, has an entry that a scope at `depth` must undo.
    #[inline(always)]
    fn has_jumped_out_of(&self, record: &Self, depth: usize) -> bool {
        let reentry = record.reentries.borrow().last().map(|it| it.depth);
        let attachment = record.attachment.get().filter(|_| !ptr::eq(record, self));
        reentry.or(attachment.map(|it| it.depth)) >= Some(depth)
            && self.depth.get() == 0
            && record.depth.get() == 0
    }

    /// Leaves another `record` idle, or blocked as it was before those entries. The scope itself restores this one.
    fn undo_entries(&self, record: &Self, depth: usize) -> Option<Membership> {
        let reentry = record.take_reentries(depth);
        if ptr::eq(record, self) {
            return None;
        }
        if record.activity() != Activity::Running {
            record.wake(Activity::Unmounting);
        }
        if let Some(attachment) = record.attachment.get().filter(|it| it.depth >= depth) {
            // SAFETY: it is awake, on this thread's own stack.
            unsafe { record.top().keep_upcalls(0) };
            return Some(record.detach(Attachment { outer: self, ..attachment }));
        }
        let Reentry { anchor, blocked, .. } = reentry?;
        record.top().youngest_anchor.set(anchor);
        blocked.block_again(record);
        None
    }

    /// Gives the oldest of those that it removes.
    fn take_reentries(&self, depth: usize) -> Option<Reentry> {
        let mut all = self.reentries.borrow_mut();
        let first = all.partition_point(|it| it.depth < depth);
        all.drain(first..).next()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// As one in a sanitizer's fake frame is.
    #[test]
    fn scope_that_lies_off_the_stack_is_no_sign_of_a_jump() {
        let has_jumped = || {
            let record = current_record().unwrap();
            record.blocked_scope.set(StackAddr(8));
            record.runs_or_has_jumped_to(arch::stack_pointer())
        };
        assert!(!crate::Registry::new().attach(|_| blocking(has_jumped)).unwrap());
    }
}
