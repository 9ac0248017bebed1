//! The registry's record of one stack, and the claim that lets a thread read a parked one.

use super::anchor::Anchor;
use super::table::StackTable;
use super::word::StackWord;
use crate::addr::{StackAddr, StackBounds, WORD};
use crate::arch;
use crate::arch::Registers;
use crate::id::{Epoch, StackId};
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicU64, Backoff, Cell};
use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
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
    /// Where the live part ends, unless the stack is running; plus how it was left.
    sp: Cell<usize>,
    pub(crate) youngest_anchor: Cell<*const Anchor>,
    /// While mounted, the stack beneath, plus `BENEATH`. Otherwise, how far from home the live part
    /// has been copied. Sharing a word keeps the slot to one cache line.
    place: Cell<*const Slot>,
    /// For a stack whose switch may save registers where no walker looks. Few ever need it.
    saved: UnsafeCell<Option<Box<Saved>>>,
}

struct Saved {
    registers: MaybeUninit<Registers>,
    /// A copy of the youngest frames, which may return before the switch and so give up their spills.
    frames: Vec<usize>,
}

/// A kibibyte for the embedder's frames, and the rest for ours.
const SAVED_FRAME_BYTES: usize = if cfg!(windows) { 1536 } else { 1280 };

/// Flags in the low bits of words that are otherwise aligned.
const WITH_REGISTERS: usize = 1;
const WITH_FRAMES: usize = 2;
const SUSPENDING: usize = 4;
const BENEATH: usize = 1;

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
        self.leave_at(self.bounds.get().high);
    }

    /// Notes that the live part ends at `sp`, and holds the stack's registers.
    #[inline(always)]
    pub(crate) fn leave_at(&self, sp: StackAddr) {
        self.sp.set(sp.0);
    }

    /// As `leave_at`, just before a switch away.
    #[inline(always)]
    pub(crate) fn suspend_at(&self, sp: StackAddr) {
        self.sp.set(sp.0 + SUSPENDING);
    }

    /// Whether the stack was last left by a switch of its own, since this was last asked.
    pub(crate) fn take_suspension(&self) -> bool {
        self.sp.replace(self.sp.get() & !SUSPENDING) & SUSPENDING != 0
    }

    /// Notes that the live part ends at the caller's frame, which outlasts the switch, and keeps the
    /// registers that are not in it (rule 15).
    ///
    /// # Safety
    /// The caller owns the slot.
    #[inline(always)]
    pub(crate) unsafe fn leave_here(&self) {
        // SAFETY: the cells are the owner's.
        let saved = unsafe { &mut *self.saved.get() }.get_or_insert_with(Saved::new);
        self.sp.set(arch::save_registers(&mut saved.registers).0 + WITH_REGISTERS);
    }

    /// As `suspend_at`, for frames that may return before the switch (rule 15).
    ///
    /// # Safety
    /// The caller owns the slot and runs on its stack, beneath `sp`.
    #[inline(never)]
    pub(crate) unsafe fn suspend_from_hook(&self, sp: StackAddr) {
        // SAFETY: the cells are the owner's.
        let saved = unsafe { &mut *self.saved.get() }.get_or_insert_with(Saved::new);
        let words = sp.0..(sp.0 + SAVED_FRAME_BYTES).min(self.bounds.get().high.0 & !(WORD - 1));
        saved.frames.clear();
        // SAFETY: they are aligned words of the caller's own frames.
        saved.frames.extend(words.step_by(WORD).map(|addr| unsafe { arch::read_word(addr) }));
        self.sp.set(sp.0 + WITH_FRAMES + SUSPENDING);
    }

    #[inline]
    pub(crate) fn sp(&self) -> StackAddr {
        StackAddr(self.sp.get() & !(WITH_REGISTERS | WITH_FRAMES | SUSPENDING))
    }

    /// The address of its youngest anchor, or zero.
    #[inline]
    pub(crate) fn anchor(&self) -> StackAddr {
        StackAddr(self.youngest_anchor.get().addr())
    }

    /// The registers that the stack was left with, unless they lie on it.
    ///
    /// # Safety
    /// The caller owns the slot for as long as it uses the result.
    #[inline]
    pub(crate) unsafe fn registers(&self) -> &[usize] {
        // SAFETY: the cells are the owner's.
        match (unsafe { &*self.saved.get() }, self.sp.get() & (WITH_REGISTERS | WITH_FRAMES)) {
            // SAFETY: `leave_here` sets the flag once it has filled them.
            (Some(saved), WITH_REGISTERS) => unsafe { saved.registers.assume_init_ref() },
            (Some(saved), WITH_FRAMES) => &saved.frames,
            _ => &[],
        }
    }

    #[inline(always)]
    pub(crate) fn set_parent(&self, parent: *const Slot) {
        self.place.set(parent.wrapping_byte_add(BENEATH));
    }

    /// The stack beneath this mounted one. Null for a carrier's own.
    #[inline(always)]
    pub(crate) fn parent(&self) -> *const Slot {
        self.place.get().wrapping_byte_sub(BENEATH)
    }

    #[inline]
    pub(crate) fn set_copy_offset(&self, offset: isize) {
        self.place.set(ptr::without_provenance(offset.cast_unsigned()));
    }

    /// A mount overwrites it, so none outlives the frames that it describes.
    #[inline]
    pub(crate) fn copy_offset(&self) -> isize {
        let place = self.place.get().addr();
        if place & BENEATH == 0 { place.cast_signed() } else { 0 }
    }

    /// This mounted stack and those beneath it, youngest first.
    ///
    /// # Safety
    /// The caller owns the whole chain for as long as it uses the result.
    pub(crate) unsafe fn chain(&self) -> impl Iterator<Item = &Slot> + Clone {
        // SAFETY: a parent stays mounted beneath its child, and slots live as long as their table.
        std::iter::successors(Some(self), |slot| unsafe { slot.parent().as_ref() })
    }
}

impl Saved {
    #[cold]
    fn new() -> Box<Self> {
        Box::new(Self { registers: MaybeUninit::uninit(), frames: Vec::new() })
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
