//! The registry's record of one stack, and the claim that lets a thread read a parked one.

use super::anchor::Anchor;
use super::departure::Saved;
use super::table::StackTable;
use super::word::StackWord;
use crate::addr::{StackAddr, StackBounds};
use crate::id::{Epoch, StackId};
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicU64, Backoff, Cell, IS_MODEL};
use crate::{arch, sys};
use std::cell::UnsafeCell;
use std::mem::offset_of;
use std::ptr;

/// The cells belong to the stack's present owner:
///
/// - while it is mounted, to its carrier, or to the walker that holds that carrier (blocked or
///   suspended);
/// - while it is claimed, to the claimant;
/// - while it has no frames, to the holder of its [`Stack`](crate::Stack): a walker that claims an
///   empty stack touches no cell.
#[repr(align(64))]
pub(crate) struct Slot {
    word: AtomicU64,
    /// The last walk that has dealt with this slot.
    seen: Cell<Epoch>,
    pub(crate) bounds: Cell<StackBounds>,
    /// Where the live part ends, unless the stack is running; plus [how it was left](super::departure).
    pub(super) sp: Cell<usize>,
    pub(crate) youngest_anchor: Cell<*const Anchor>,
    /// While mounted, the stack that mounted it, plus `IS_PARENT`. Otherwise, how far from home the live part
    /// has been copied. Sharing a word keeps the slot to one cache line.
    place: Cell<*const Slot>,
    /// For a stack whose switch may save registers where no walker looks. Few ever need it.
    pub(super) saved: UnsafeCell<Option<Box<Saved>>>,
}

const IS_PARENT: usize = 1;

// SAFETY: the state word hands the cells from one owner to the next, as described above.
unsafe impl Sync for Slot {}
// SAFETY: the pointers in the cells are followed only by that owner, on whichever thread.
unsafe impl Send for Slot {}

#[must_use]
pub(crate) enum Claim<'a> {
    Won(ClaimGuard<'a>),
    Mounted(StackId),
}

impl Slot {
    pub(crate) fn new(index: usize) -> Self {
        Self {
            word: AtomicU64::new(StackWord::unused(index).0),
            seen: Cell::new(Epoch::default()),
            bounds: Cell::new(StackBounds::EMPTY),
            sp: Cell::new(0),
            youngest_anchor: Cell::new(ptr::null()),
            place: Cell::new(ptr::null()),
            saved: UnsafeCell::new(None),
        }
    }

    /// The word as its owner last left it, but for what a walker may be doing to it.
    #[inline]
    pub(crate) fn own_word(&self) -> StackWord {
        StackWord(self.word.load(Relaxed))
    }

    /// Replaces the word of a stack that the caller owns.
    #[inline]
    pub(crate) fn publish(&self, word: StackWord) {
        crate::plant!(WeakenStateWord => return self.word.store(word.0, Relaxed));
        // Pairs with the Acquires in `claim`: our use of the frames and cells ends before the next
        // owner's begins, and a report delivered at the mount barrier is there for the walker.
        self.word.store(word.0, Release);
    }

    /// Takes the stack unless it is mounted. Another claim is waited out: none spans guest code.
    #[inline]
    pub(crate) fn claim(&self, mut on_wait: impl FnMut()) -> Claim<'_> {
        let mut backoff = Backoff::default();
        loop {
            // Both Acquires pair with the Release in `publish`.
            let word = StackWord(self.word.load(Acquire));
            if word.is_mounted() {
                return Claim::Mounted(word.id());
            } else if word.is_claimed() {
                on_wait();
                backoff.snooze();
            } else if self.word.compare_exchange(word.0, word.claimed().0, Acquire, Relaxed).is_ok()
            {
                return Claim::Won(ClaimGuard { slot: self, word });
            }
        }
    }

    /// Its bounds, for a thread that does not own it. They may be half changed.
    pub(super) fn glimpse_bounds(&self) -> StackBounds {
        if IS_MODEL {
            return StackBounds::EMPTY;
        }
        let cell = (&raw const self.bounds).expose_provenance();
        // SAFETY: outside a model the cell is just its two words, and a race with this read is the machine's.
        let read = |offset| StackAddr(unsafe { arch::read_word(cell + offset) });
        StackBounds {
            low: read(offset_of!(StackBounds, low)),
            high: read(offset_of!(StackBounds, high)),
        }
    }

    /// The last walk that has dealt with this slot.
    pub(crate) fn seen(&self) -> Epoch {
        self.seen.get()
    }

    /// Records that walk `epoch` has dealt with this slot, and says whether it had not before.
    pub(crate) fn first_sight(&self, epoch: Epoch) -> bool {
        let first = self.seen.get() < epoch;
        if first {
            self.seen.set(epoch);
        }
        first
    }

    #[inline]
    pub(crate) fn forget_frames(&self) {
        self.youngest_anchor.set(ptr::null());
        self.leave_empty();
    }

    /// The address of its youngest anchor, or zero.
    #[inline]
    pub(crate) fn anchor(&self) -> StackAddr {
        StackAddr(self.youngest_anchor.get().addr())
    }

    /// Where so many words at `start` stand among this stack's frames, if a live one has them. The caller runs on it.
    ///
    /// For a local that AddressSanitizer has moved, that is the place of its function's real frame.
    #[inline]
    pub(crate) fn place_of_local(&self, start: StackAddr, words: usize) -> Option<StackAddr> {
        let live = StackBounds { low: arch::stack_pointer(), ..self.bounds.get() };
        if live.holds(start, words) {
            return Some(start);
        }
        sys::fake_frame(start.0)
            .filter(|it| it.is_of(live) && it.holds(start, words))
            .map(|it| it.real)
    }

    #[inline(always)]
    pub(crate) fn set_parent(&self, parent: *const Slot) {
        self.place.set(parent.wrapping_byte_add(IS_PARENT));
    }

    /// The stack that has mounted this one. Null for a carrier's own.
    #[inline(always)]
    pub(crate) fn parent(&self) -> *const Slot {
        self.place.get().wrapping_byte_sub(IS_PARENT)
    }

    #[inline]
    pub(crate) fn set_copy_offset(&self, offset: isize) {
        self.place.set(ptr::without_provenance(offset.cast_unsigned()));
    }

    /// A mount overwrites it, so none outlives the frames that it describes.
    #[inline]
    pub(crate) fn copy_offset(&self) -> isize {
        let place = self.place.get().addr();
        if place & IS_PARENT == 0 { place.cast_signed() } else { 0 }
    }

    /// This mounted stack and the older ones on its chain, youngest first.
    ///
    /// # Safety
    /// The caller owns the whole chain for as long as it uses the result.
    pub(crate) unsafe fn chain(&self) -> impl Iterator<Item = &Slot> + Clone {
        // SAFETY: a parent stays mounted for as long as its child, and slots live as long as their table.
        std::iter::successors(Some(self), |slot| unsafe { slot.parent().as_ref() })
    }
}

/// Proof of sole access to a stack that is not running. Dropping it publishes `word`.
pub(crate) struct ClaimGuard<'a> {
    slot: &'a Slot,
    pub(crate) word: StackWord,
}

impl ClaimGuard<'_> {
    pub(crate) fn mark_dirty(&mut self, table: &StackTable) {
        self.word = table.mark_dirty(self.word);
    }

    /// The only way to clear the flag (rule 4).
    pub(crate) fn mark_clean(&mut self, table: &StackTable) {
        self.word = table.mark_clean(self.word);
    }
}

impl Drop for ClaimGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.slot.publish(self.word);
    }
}
