//! A thread's place among the carriers of a registry. It can have one in each of several.
//!
//! A member that is inside no `attach` is *idle*: it counts as blocked, and has no frames.

use crate::addr::StackBounds;
use crate::error::{Error, corrupt};
use crate::registry::Registry;
use crate::registry::{CarrierRecord, current_record, memberships, set_first_membership};
use crate::sync::{Arc, thread, thread_local};
use crate::sys;
use std::cell::RefCell;
use std::ptr;

thread_local!(static KEPT: Kept = Kept::default());

#[derive(Default)]
struct Kept(RefCell<Vec<Membership>>);

impl Drop for Kept {
    /// `exit` runs this too, on whichever fiber calls it. That carrier stays as it is, and so does an idle one
    /// that cannot wait to leave.
    fn drop(&mut self) {
        for membership in self.0.take() {
            let (record, is_last) = (&membership.0, membership.0.memberships.get() == 1);
            if record.is_current()
                || sys::have_other_threads_been_killed()
                || sys::THREADS_EXIT_UNDER_A_LOCK
                    && is_last
                    && !record.registry.shared.carriers.try_leave(record)
            {
                std::mem::forget(membership);
            }
        }
    }
}

impl Registry {
    /// Keeps this thread a carrier until [`detach_thread`](Self::detach_thread), or until it exits: for
    /// a pool's start hook. Calls nest.
    ///
    /// The thread is *idle* outside [`attach`](Self::attach), so no walk waits for it. But `attach` then
    /// takes no lock and does not allocate, the thread keeps its [`CarrierId`](crate::CarrierId), and a
    /// scheduler's hooks can [report its switches](Self::before_switch).
    ///
    /// # Panics
    /// Among the last destructors of a thread that is exiting.
    pub fn attach_thread(&self) -> Result<(), Error> {
        Membership::of(self, None).map(keep)
    }

    /// Undoes one [`attach_thread`](Self::attach_thread), and says whether there was one. The last one
    /// aborts in the middle of a reported switch, or on the fiber that it led to.
    pub fn detach_thread(&self) -> bool {
        take_kept(self).is_some()
    }
}

// None of these is inlined: a caller on a green stack may have been on another thread a moment ago.

#[inline(never)]
fn keep(membership: Membership) {
    // Where every thread-local has a destructor, the first to be used goes last. `Kept::drop` reads this one.
    let _ = current_record();
    KEPT.with(|kept| kept.0.borrow_mut().push(membership));
}

#[inline(never)]
fn take_kept(registry: &Registry) -> Option<Membership> {
    let take =
        |kept: &Kept| kept.0.borrow_mut().extract_if(.., |it| it.0.registry == *registry).next();
    KEPT.try_with(take).ok()?
}

/// One reason for a thread to be a member. It stays on that thread.
pub(super) struct Membership(pub(super) Arc<CarrierRecord>);

impl Membership {
    /// Joins, idle, unless the thread is a member. `earlier` is used again if it was this thread's,
    /// so that its id and its poll word stay the same.
    pub(super) fn of(
        registry: &Registry,
        earlier: Option<Arc<CarrierRecord>>,
    ) -> Result<Self, Error> {
        let record = match registry.record_of_thread() {
            Some(record) => record.share(),
            None => Self::join(registry, earlier)?,
        };
        record.memberships.set(record.memberships.get() + 1);
        Ok(Self(record))
    }

    #[cold]
    fn join(
        registry: &Registry,
        earlier: Option<Arc<CarrierRecord>>,
    ) -> Result<Arc<CarrierRecord>, Error> {
        if registry.refuses_walks() && registry.shared.carriers.is_stopped() {
            return Err(Error::WorldStopped);
        }
        // SAFETY: the bounds are empty.
        let own = unsafe { registry.register_stack(StackBounds::EMPTY) }?;
        let mut claim = own.table.claim_own(own.slot());
        own.slot().set_parent(ptr::null());
        claim.word = claim.word.mounted();
        drop(claim);

        let earlier = earlier.filter(|record| record.thread_id == thread::current().id());
        let record = registry.shared.carriers.join(|id| {
            let record = earlier.unwrap_or_else(|| CarrierRecord::new(id, registry));
            record.start_on(own);
            record
        });
        record.next_of_thread.set(set_first_membership(Arc::as_ptr(&record).cast()));
        Ok(record)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let record = &self.0;
        if record.memberships.replace(record.memberships.get() - 1) > 1 {
            return;
        }
        if !record.is_idle() {
            corrupt(format_args!("{} left with a stack mounted", record.id));
        } else if record.is_current() {
            corrupt(format_args!("{} left in the middle of a switch", record.id));
        }
        let (this, next) = (Arc::as_ptr(record).cast(), record.next_of_thread.get());
        match memberships().find(|earlier| earlier.next_of_thread.get() == this) {
            Some(earlier) => earlier.next_of_thread.set(next),
            None => _ = set_first_membership(next),
        }
        let own = record.own_stack.take().expect("a member has a stack of its own");
        if record.registry.is_left_behind() {
            return std::mem::forget(own);
        }
        // It answered as it became idle (rule 8).
        record.registry.shared.carriers.leave(record);
        own.slot().publish(own.slot().own_word().finished());
    }
}
