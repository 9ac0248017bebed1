//! A thread's place among the carriers of a registry. It can have one in each of several.
//!
//! A member that is inside no `attach` is *idle*: it counts as blocked, and has no frames.

use super::switch::{Misuse, Outgoing};
use crate::error::{Error, corrupt};
use crate::plant;
use crate::registry::{Activity, CarrierRecord, Registry};
use crate::registry::{memberships, set_current_record, set_first_membership};
use crate::stack::Stack;
use crate::sync::Arc;
use crate::sys::{ExitHook, undisturbed};
use std::ops::Deref;
use std::ptr::{self, NonNull};

impl Registry {
    /// Keeps this thread a carrier until [`detach_thread`](Self::detach_thread), or until it exits: for
    /// a pool's start hook. Calls nest.
    ///
    /// The thread is *idle* outside [`attach`](Self::attach), so no walk waits for it. But `attach` then
    /// takes no lock and seldom allocates, the thread keeps its [`CarrierId`](crate::CarrierId), and a
    /// scheduler's hooks can [report its switches](Self::before_switch).
    pub fn attach_thread(&self) -> Result<(), Error> {
        let membership = Membership::of(self, None)?;
        membership.lasting.update(|count| count + 1);
        std::mem::forget(membership);
        Ok(())
    }

    /// Undoes one [`attach_thread`](Self::attach_thread), and says whether there was one.
    ///
    /// # Panics
    /// If it is the last one, in the middle of a reported switch or on the fiber that it led to.
    pub fn detach_thread(&self) -> bool {
        try_detach_thread(self).unwrap_or_else(super::refuse)
    }
}

/// [`Registry::detach_thread`], with an error in place of the panic.
pub fn try_detach_thread(registry: &Registry) -> Result<bool, Misuse> {
    let Some(record) = registry.record_of_thread().filter(|it| it.lasting.get() > 0) else {
        return Ok(false);
    };
    if record.memberships.get() == 1 && record.is_current() {
        return Err("this thread is running, on a fiber or in a switch");
    }
    record.lasting.update(|count| count - 1);
    // SAFETY: `attach_thread` has forgotten one.
    drop(unsafe { Membership::forgotten(record) });
    Ok(true)
}

/// One reason for a thread to be a member. It stays on that thread, whose list holds the record meanwhile. So one that
/// is never dropped, in a frame that a jump or a cancellation has skipped, leaves nothing behind.
pub(super) struct Membership(NonNull<CarrierRecord>);

impl Membership {
    /// Joins, idle, unless the thread is a member. `earlier` is used again if it was this thread's,
    /// so that its id and its poll word stay the same.
    pub(super) fn of(
        registry: &Registry,
        earlier: Option<Arc<CarrierRecord>>,
    ) -> Result<Self, Error> {
        let record = match registry.record_of_thread() {
            Some(record) => record,
            None => undisturbed(|| Self::join(registry, earlier))?,
        };
        record.memberships.update(|count| count + 1);
        Ok(Self(record.into()))
    }

    /// # Safety
    /// One of this thread's for `record` will never be dropped, and is taken up only this once.
    pub(super) unsafe fn forgotten(record: &CarrierRecord) -> Self {
        Self(record.into())
    }

    #[cold]
    fn join<'a>(
        registry: &Registry,
        earlier: Option<Arc<CarrierRecord>>,
    ) -> Result<&'a CarrierRecord, Error> {
        if registry.is_stopped_by_caller() {
            return Err(Error::WorldStopped);
        }
        let own = Stack::empty(&registry.shared.stacks)?;
        let mut claim = own.table.claim_own(own.slot());
        own.slot().set_parent(ptr::null());
        claim.word = claim.word.mounted();
        drop(claim);

        let earlier = earlier.filter(|record| record.is_of_caller());
        let record = Arc::into_raw(registry.shared.carriers.join(|id| {
            let record = earlier.unwrap_or_else(|| CarrierRecord::new(id, registry));
            record.start_on(own);
            record
        }));
        // SAFETY: the thread's list holds it until `leave`.
        let record = unsafe { &*record };
        record.next_of_thread.set(set_first_membership(ptr::from_ref(record).cast()));
        static AT_EXIT: ExitHook = ExitHook::new(leave_all);
        AT_EXIT.arm();
        Ok(record)
    }

    /// The carrier has answered any walk as it became idle (rule 8).
    #[cold]
    fn leave(&self) {
        if !self.is_idle() {
            corrupt(format_args!("{} left with a stack mounted", self.id));
        } else if self.is_current() {
            corrupt(format_args!("{} left in the middle of a switch", self.id));
        }
        let (this, next) = (self.0.as_ptr().cast_const(), self.next_of_thread.get());
        match memberships().find(|earlier| earlier.next_of_thread.get() == this.cast()) {
            Some(earlier) => earlier.next_of_thread.set(next),
            None => _ = set_first_membership(next),
        }
        if self.registry.is_left_behind() {
            return;
        }
        // SAFETY: it is the reference that `join` gave the list.
        let record = unsafe { Arc::from_raw(this) };
        record.registry.shared.carriers.leave(&record);
        let own = record.own_stack.take().expect("a member has a stack of its own");
        own.slot().publish(own.slot().own_word().finished());
    }
}

impl Deref for Membership {
    type Target = CarrierRecord;

    #[inline]
    fn deref(&self) -> &CarrierRecord {
        // SAFETY: the thread's list holds it.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // Dropped last, and without giving up the list's memory.
        let _kept = (self.is_idle().then(|| self.kept.borrow_mut()))
            .map(|mut kept| (kept.pop(), Vec::from_iter(kept.drain(..))));
        if self.memberships.replace(self.memberships.get() - 1) == 1 {
            undisturbed(|| self.leave());
        }
    }
}

/// Runs as a thread ends, inside any number of scopes whose frames have gone.
fn leave_all() {
    let _ours = crate::tsan::InLibrary::running();
    set_current_record(ptr::null());
    // All first, since giving up one may wait, and the others' walks must not wait for that.
    for record in memberships().filter(|it| !it.word.load().is_blocked()) {
        record.give_up_frames();
    }
    while let Some(record) = memberships().next() {
        if !record.is_idle() {
            // No walker reads the stacks of a thread that keeps the world stopped.
            if record.check_can_wake().is_ok() && !record.registry.is_left_behind() {
                plant!(ExitWithoutWaking => record.give_up_frames());
                record.wake(Activity::Unmounting);
            }
            record.give_up_frames();
        }
        record.memberships.set(1);
        // SAFETY: that one stands for all that there were.
        drop(unsafe { Membership::forgotten(record) });
    }
}

impl CarrierRecord {
    /// Makes it idle. Its thread calls this, and no walker holds it.
    fn give_up_frames(&self) {
        self.set_activity(Activity::Unmounting);
        while !self.top().parent().is_null() {
            self.release_top(Outgoing::Ends);
        }
        self.clear_own_stack();
        self.block();
        let fibers = self.fibers.take();
        if self.registry.is_left_behind() {
            std::mem::forget(fibers);
        }
    }
}
