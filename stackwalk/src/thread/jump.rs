//! Putting a thread back as it was, after a jump such as `longjmp` has skipped the ends of some scopes.
//!
//! Their memory is lost, so the records keep what it takes to undo each *entry* into a registry from outside it: the
//! [`Attachment`] that ends idleness, and each [`Reentry`] since. A thread's entries nest, so an entry's depth says
//! whether it is younger than a scope. Only on a thread's own stack can a jump cross from one registry to another.

use crate::addr::StackAddr;
use crate::arch;
use crate::error::Error;
use crate::registry::{Activity, Attachment, CarrierRecord, Reentry};
use crate::registry::{current_record, memberships, set_current_record};
use std::ptr;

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
            && self.rejoin(usize::MAX).is_ok()
    }

    /// Has this thread run as this carrier again, at the end of a scope. A jump may have skipped the ends of younger
    /// ones, and so left it blocked, or in other registries: it had made `depth` entries as the scope began.
    #[inline(always)]
    pub(super) fn rejoin(&self, depth: usize) -> Result<(), Error> {
        let (is_current, sp) = (self.is_current(), arch::stack_pointer());
        if !(is_current && self.is_running_at(sp)) {
            if is_current && self.top().bounds.get().contains(sp) {
                self.check_can_wake()?;
            } else {
                self.leave_current_registry(depth)?;
            }
            self.wake(Activity::Running);
        }
        while let Some(skipped) = memberships().find(|it| self.has_jumped_out_of(it, depth)) {
            self.undo_entries(skipped, depth);
        }
        Ok(())
    }

    /// It comes before any wait. The thread may be running in that registry, with anchors whose frames have gone.
    #[inline(never)]
    fn leave_current_registry(&self, depth: usize) -> Result<(), Error> {
        let sp = arch::stack_pointer();
        let other = current_record().filter(|&it| !ptr::eq(it, self));
        if !self.top_bounds_towards(sp).contains(sp)
            || other.is_some_and(|it| !self.has_jumped_out_of(it, depth))
        {
            return Err(Error::Misuse("the scope is of another stack, or a mount is still open"));
        }
        self.check_can_wake()?;
        other.inspect(|it| self.undo_entries(it, depth));
        set_current_record(self);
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
    #[cold]
    fn undo_entries(&self, record: &Self, depth: usize) {
        let reentry = record.take_reentries(depth);
        if ptr::eq(record, self) {
            return;
        }
        if record.activity() != Activity::Running {
            record.wake(Activity::Unmounting);
        }
        if let Some(attachment) = record.attachment.get().filter(|it| it.depth >= depth) {
            record.detach(Attachment { outer: self, ..attachment });
        } else if let Some(Reentry { anchor, blocked, .. }) = reentry {
            record.top().youngest_anchor.set(anchor);
            blocked.block_again(record);
        }
    }

    /// Gives the oldest of those that it removes.
    fn take_reentries(&self, depth: usize) -> Option<Reentry> {
        let mut all = self.reentries.borrow_mut();
        let first = all.partition_point(|it| it.depth < depth);
        all.drain(first..).next()
    }
}
