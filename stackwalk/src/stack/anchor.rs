//! Anchors: where the precise walker finds JIT frames among Rust frames.
//!
//! Rust functions need not keep a frame pointer, so the chain of frame records is whole only within
//! a run of JIT frames. Whoever leaves JIT code pushes an anchor that says where its run begins.
//!
//! ```text
//!   older   | Rust            |
//!           | JIT   f         | <--+  frame pointers, while the return
//!           | JIT   g         | ---+  address is in the code range
//!           | Rust  helper    |  exit anchor: g's frame pointer, and the return address into g or its place
//!   younger | Rust  interpret |  marker anchor: a word of the embedder's
//! ```

use super::slot::Slot;
use crate::addr::{CodeAddr, ReturnAddr, StackAddr};
use crate::arch;
use std::cell::Cell;
use std::ptr::{self, NonNull};
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

/// One link of a stack's list of anchors. It lives in a frame of that stack.
#[derive(Debug)]
#[repr(C)]
pub struct Anchor {
    older: Cell<*const Anchor>,
    /// Or `MARKER` or `HOLDER`. With `BY_SLOT`, `word` says where the return address is stored. With `ROOTS`
    /// alone, this counts the references that begin at `word`.
    fp: StackAddr,
    word: Cell<u64>,
}

impl Anchor {
    /// The fields are read as this many words, in order, wherever the stack's bytes are now.
    pub(crate) const WORDS: usize = 3;
    pub(crate) const MARKER: usize = 0;
    pub(crate) const HOLDER: usize = 1;
    pub(crate) const BY_SLOT: usize = 1 << (usize::BITS - 1);
    pub(crate) const ROOTS: usize = 1 << (usize::BITS - 2);
    /// In the `word` of an anchor that is `BY_SLOT`.
    pub(crate) const MAY_BE_SIGNED: usize = 1;
    const SPENT: *const Self = ptr::without_provenance(0xdead);

    /// JIT code whose frame pointer is `fp` has made a call that will return to `return_addr`.
    ///
    /// If that address is outside the code range, the anchor leads to no frame and `fp` may be
    /// anything. So one helper can serve callers in JIT code and in Rust.
    ///
    /// It holds only a copy of the address, so that call cannot be diverted.
    #[inline]
    pub fn exit(fp: StackAddr, return_addr: ReturnAddr) -> Self {
        // Any other would make it another kind.
        let fp = StackAddr((fp.0 % Self::ROOTS).max(Self::HOLDER + 1));
        Self { older: Cell::new(ptr::null()), fp, word: Cell::new(return_addr.0 as u64) }
    }

    /// As [`exit`](Self::exit), for a call that will return to whatever address the stack word at
    /// `return_slot` then holds. Such a call can be diverted.
    ///
    /// On x86-64 that word is at the callee's first stack pointer. On aarch64 it takes a shim that saves
    /// the link register, makes the call, and returns through what it saved. The call is not diverted unless the
    /// shim's code shows that it does not sign that address, and the functions between it and the push keep frame
    /// pointers, as they do by default.
    #[inline]
    pub fn exit_through(fp: StackAddr, return_slot: StackAddr) -> Self {
        let fp = StackAddr(fp.0 | Self::BY_SLOT);
        Self { older: Cell::new(ptr::null()), fp, word: Cell::new(return_slot.0 as u64) }
    }

    /// A frame with no machine code of its own, such as an interpreted one. The precise walker
    /// reports it as [`Frame::Marker`](crate::Frame::Marker).
    #[inline]
    pub fn marker(word: u64) -> Self {
        Self { older: Cell::new(ptr::null()), fp: StackAddr(Self::MARKER), word: Cell::new(word) }
    }

    /// An address that this stack may yet call. Every walker reports it as a [`Frame::Word`](crate::Frame::Word).
    #[inline]
    pub fn holder(code: CodeAddr) -> Self {
        let word = Cell::new(code.0 as u64);
        Self { older: Cell::new(ptr::null()), fp: StackAddr(Self::HOLDER), word }
    }

    /// Heap references that a host frame keeps, for a [precise scan](crate::roots) to find and change. Pushing it
    /// promises that they lie on the same stack until it is popped, and are not touched while blocked.
    #[inline]
    pub fn roots(references: &[Cell<usize>]) -> Self {
        let word = Cell::new(references.as_ptr().expose_provenance() as u64);
        Self { older: Cell::new(ptr::null()), fp: StackAddr(Self::ROOTS + references.len()), word }
    }

    /// Makes a [`holder`](Self::holder) hold nothing. Its address is then an ordinary one, to be called
    /// before the next safepoint.
    #[inline]
    pub fn release(&self) {
        debug_assert_eq!(self.fp.0, Self::HOLDER, "only a holder can be released");
        self.word.set(0);
    }

    /// Marks one that has been popped: it holds nothing, and a walk that still reaches it aborts.
    #[inline]
    pub(crate) fn spend(&self) {
        self.older.set(Self::SPENT);
        self.word.set(0);
    }

    /// # Safety
    /// It has been pushed on the caller's stack.
    #[inline]
    pub(crate) unsafe fn follows_a_spent_one(&self) -> bool {
        let older = self.older.get().expose_provenance();
        // SAFETY: it is a word of that stack, though its frame may have gone.
        older != 0 && unsafe { arch::read_word(older) } == Self::SPENT.addr()
    }

    /// Changes the word of a marker, as its frame moves on.
    #[inline]
    pub fn set_marker(&self, word: u64) {
        debug_assert_eq!(self.fp.0, Self::MARKER, "only a marker's word can change");
        self.word.set(word);
    }
}

/// The anchors of one stack. It stays valid when the stack moves to another carrier.
///
/// Code runs *on this stack* while [`Carrier::stack_id`](crate::Carrier::stack_id) names it.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Anchors(NonNull<Slot>);

// SAFETY: it is only an address; each use is `unsafe` and requires running on that stack.
unsafe impl Send for Anchors {}
// SAFETY: as for `Send`.
unsafe impl Sync for Anchors {}

impl Anchors {
    #[inline]
    pub(crate) fn of(slot: &Slot) -> Self {
        Self(NonNull::from(slot))
    }

    #[inline]
    pub(crate) fn are_of(self, slot: &Slot) -> bool {
        self.0 == NonNull::from(slot)
    }

    /// # Safety
    /// The stack is on the caller's chain.
    #[inline(always)]
    pub(crate) unsafe fn slot<'a>(self) -> &'a Slot {
        // SAFETY: a carrier holds the registry, and so the slots, of the stacks that it has mounted.
        unsafe { self.0.as_ref() }
    }

    /// Makes `anchor` the youngest.
    ///
    /// # Safety
    /// The caller runs on this stack, and is not blocked. `anchor` lies on this stack, describes it
    /// truly, and does not move until it is popped or the stack's frames are discarded.
    #[inline(always)]
    pub unsafe fn push(self, anchor: &Anchor) {
        // SAFETY: the caller runs on the stack, so the slot is ours.
        let youngest = unsafe { &self.slot().youngest_anchor };
        anchor.older.set(youngest.get());
        if anchor.fp.0 >= Anchor::BY_SLOT && arch::signing::is_possible() {
            let slot = anchor.word.get() as usize & !Anchor::MAY_BE_SIGNED;
            // SAFETY: the anchor is true, so a frame of this stack has that slot.
            let is_signed = unsafe { super::signing::may_be_signed(StackAddr(slot)) };
            anchor.word.set((slot | if is_signed { Anchor::MAY_BE_SIGNED } else { 0 }) as u64);
        }
        // A sampler's signal handler on this thread must not find a link half made.
        compiler_fence(SeqCst);
        youngest.set(anchor);
    }

    /// Removes `anchor` and all that are younger.
    ///
    /// # Safety
    /// The caller runs on this stack, is not blocked, and has pushed `anchor` on it.
    #[inline(always)]
    pub unsafe fn pop(self, anchor: &Anchor) {
        // SAFETY: the caller runs on the stack, so the slot is ours.
        unsafe { self.slot() }.youngest_anchor.set(anchor.older.get());
        // Unlinked before its memory is reused, as a signal handler on this thread sees it.
        compiler_fence(SeqCst);
    }

    /// Removes every anchor, before a jump past their frames.
    ///
    /// # Safety
    /// The caller runs on this stack, is not blocked, and will not return into their frames.
    #[inline]
    pub unsafe fn clear(self) {
        // SAFETY: the caller runs on the stack, so the slot is ours.
        unsafe { self.slot() }.youngest_anchor.set(ptr::null());
        // As in `pop`.
        compiler_fence(SeqCst);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn no_frame_pointer_turns_an_exit_into_another_kind_of_anchor() {
        for fp in [0, 1, Anchor::ROOTS, Anchor::BY_SLOT, usize::MAX].map(StackAddr) {
            assert!(
                (Anchor::HOLDER + 1..Anchor::ROOTS).contains(&Anchor::exit(fp, ReturnAddr(0)).fp.0)
            );
            assert!(Anchor::exit_through(fp, StackAddr(0)).fp.0 >= Anchor::BY_SLOT);
        }
    }

    #[test]
    fn push_notes_only_of_a_return_slot_that_it_may_be_signed() {
        // No frame has this word, so nothing shows that it is not signed.
        static RETURN_SLOT: usize = 4096;
        let (slot, word) = (Slot::new(0), (&raw const RETURN_SLOT).expose_provenance());
        let pushed_twice = |anchor: Anchor| {
            // SAFETY: the slot is ours, and nothing walks it.
            (0..2).for_each(|_| unsafe { Anchors::of(&slot).push(&anchor) });
            anchor.word.get() as usize - word
        };
        let note = if arch::signing::is_possible() { Anchor::MAY_BE_SIGNED } else { 0 };
        assert_eq!(pushed_twice(Anchor::exit_through(StackAddr(64), StackAddr(word))), note);
        assert_eq!(pushed_twice(Anchor::exit(StackAddr(64), ReturnAddr(word))), 0);
    }
}
