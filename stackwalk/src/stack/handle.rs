//! The handle of a registered coroutine stack.

use super::anchor::Anchors;
use super::slot::Slot;
use super::table::StackTable;
use crate::addr::StackBounds;
use crate::error::Error;
use crate::id::StackId;
use crate::sync::Arc;
use std::fmt;
use std::ptr::NonNull;

/// A registered stack. Whoever holds it may [mount](crate::Carrier::mount) it.
///
/// Once its frames have gone it can serve another coroutine, which is cheaper than registering
/// again. Dropping it discards its frames and unregisters it.
pub struct Stack {
    slot: NonNull<Slot>,
    pub(crate) table: Arc<StackTable>,
}

// SAFETY: `table` keeps the slot alive, and a stack that is not mounted belongs to no thread.
unsafe impl Send for Stack {}
// SAFETY: the `&self` methods read only the atomic word.
unsafe impl Sync for Stack {}

impl Stack {
    /// # Safety
    /// As for [`Registry::register_stack`](crate::Registry::register_stack).
    pub(crate) unsafe fn new(table: &Arc<StackTable>, bounds: StackBounds) -> Result<Self, Error> {
        let mut stack = Self { slot: NonNull::from(table.allocate()?), table: table.clone() };
        // SAFETY: a fresh slot has no frames, and `bounds` is as registering requires.
        unsafe { stack.rebind(bounds) };
        Ok(stack)
    }

    /// One with no memory: a name to report frames under, or a thread's own stack before it has frames.
    pub(crate) fn empty(table: &Arc<StackTable>) -> Result<Self, Error> {
        // SAFETY: there is nothing to read.
        unsafe { Self::new(table, StackBounds::EMPTY) }
    }

    #[inline]
    pub(crate) fn slot(&self) -> &Slot {
        // SAFETY: slots live as long as the table, which `self` holds.
        unsafe { self.slot.as_ref() }
    }

    /// The name under which walks report this stack. It changes when the stack's frames go.
    #[inline]
    pub fn id(&self) -> StackId {
        self.slot().own_word().id()
    }

    /// The list that code running on this stack pushes its anchors on.
    #[inline]
    pub fn anchors(&self) -> Anchors {
        Anchors::of(self.slot())
    }

    /// Points the handle at other memory.
    ///
    /// # Safety
    /// The stack has no frames, and `bounds` is as [`register_stack`](crate::Registry::register_stack) requires.
    #[inline]
    pub unsafe fn rebind(&mut self, bounds: StackBounds) {
        let slot = self.slot();
        debug_assert!(!slot.own_word().has_frames(), "{} still has frames", self.id());
        slot.bounds.set(bounds);
        slot.leave_empty();
    }

    /// Moves a parked stack's live bytes while no walker reads them. `copy` gives the distance from
    /// their home to where they now are: zero once they are home again.
    ///
    /// # Safety
    /// All the live bytes are readable at that distance, which is a multiple of the word size, until
    /// the next call or until the frames are discarded. The stack is mounted only while at home.
    /// `copy` reaches no safepoint and does not block.
    pub unsafe fn relocate(&mut self, copy: impl FnOnce() -> isize) {
        let slot = self.slot();
        let _claim = self.table.claim_own(slot);
        slot.set_copy_offset(copy());
    }

    /// Tells walkers that the frames of this parked stack are gone, so that it holds no code.
    ///
    /// The next [mount](crate::Carrier::mount) must start a new coroutine.
    pub fn discard_frames(&mut self) {
        let slot = self.slot();
        if !slot.own_word().has_frames() {
            return;
        }
        let mut claim = self.table.claim_own(slot);
        slot.forget_frames();
        // The next cycle finds it among the dirty, and gives up its summary (rule 9).
        claim.mark_dirty(&self.table);
        claim.word = claim.word.finished();
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        self.discard_frames();
        self.table.release(self.slot());
    }
}

impl fmt::Debug for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id().fmt(f)
    }
}
