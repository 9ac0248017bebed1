//! How a thread finds its own records.
//!
//! Nothing here is inlined: a caller on a green stack may have been on another thread a moment ago.

use super::Registry;
use super::record::CarrierRecord;
use crate::addr::{StackAddr, StackBounds};
use crate::error::Error;
use crate::sync::{CARRIER, Cell, IS_MODEL, MEMBERSHIPS};
use crate::{arch, signal, sys};

/// The record of this thread's innermost `attach`. It must not be kept across a switch, nor past the end of `attach`.
#[inline(always)]
pub(crate) fn current_record<'a>() -> Option<&'a CarrierRecord> {
    #[inline]
    extern "C" fn read() -> *const () {
        sys::using_thread_locals(|| CARRIER.with(Cell::get))
    }

    // Inlined, `read` would reuse the thread-local's address after a migration. Unlike
    // `inline(never)`, this gives the caller's crate its own copy, which in an executable is one load.
    let record = arch::call_opaquely(read).cast::<CarrierRecord>();
    // SAFETY: the pointer is set only while `attach` holds the record.
    unsafe { record.as_ref() }
}

// Never inlined, for the same reason.
#[inline(never)]
pub(crate) fn set_current_record(record: *const CarrierRecord) {
    sys::using_thread_locals(|| {
        signal::set_carrier(record.expose_provenance());
        CARRIER.with(|current| current.set(record.cast()));
    });
}

#[inline(never)]
pub(crate) fn memberships<'a>() -> impl Iterator<Item = &'a CarrierRecord> {
    // SAFETY: a record is on its thread's list only while a `Membership` holds it.
    let follow = |link: *const ()| unsafe { link.cast::<CarrierRecord>().as_ref() };
    std::iter::successors(
        follow(sys::using_thread_locals(|| MEMBERSHIPS.with(Cell::get))),
        move |it| follow(it.next_of_thread.get()),
    )
}

#[inline(never)]
pub(crate) fn set_first_membership(record: *const ()) -> *const () {
    MEMBERSHIPS.with(|first| first.replace(record))
}

/// The calling thread's own stack, which `sp` may or may not be on.
#[inline(never)]
pub(crate) fn own_stack(sp: StackAddr) -> Result<StackBounds, Error> {
    thread_local!(static KNOWN: std::cell::Cell<Option<StackBounds>> = const { std::cell::Cell::new(None) });
    sys::using_thread_locals(|| {
        // A model's threads share this one.
        let known = KNOWN.get().filter(|_| !IS_MODEL);
        let bounds = known.map_or_else(|| sys::undisturbed(sys::thread_stack), Ok)?;
        let bounds = sys::grown_stack(bounds, sp).unwrap_or(bounds);
        KNOWN.set(Some(bounds));
        Ok(bounds)
    })
}

impl Registry {
    /// This thread's record, whether or not it is the current one.
    pub(crate) fn record_of_thread<'a>(&self) -> Option<&'a CarrierRecord> {
        memberships().find(|record| record.registry == *self)
    }
}

/// Comes before a registry is made.
pub(crate) fn expect_forks() {
    /// Whatever walk was open has lost its walker.
    extern "C" fn forget_walks() {
        memberships().for_each(|record| record.word.close());
    }
    static FORGET_WALKS: sys::InChild = sys::InChild::new(forget_walks);
    sys::settle_in();
    if !IS_MODEL {
        FORGET_WALKS.register();
    }
}
