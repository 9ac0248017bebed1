//! The walkers: each turns one stack that is not changing into a list of frames.

use super::copy::StackCopy;
use super::cursor::{BadLink, Cursor, Found, StackView, by_anchors};
use super::pointers::Pointers;
use super::references::{Root, RootSearch};
use super::unanchored;
use crate::addr::{CodeAddr, ReturnAddr, StackAddr, StackBounds};
use crate::arch;
use crate::id::StackId;
use crate::stack::Slot;
use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;

/// How frames are found. On one stack, the precise walker finds no code that the conservative one does not.
/// None depends on `RUSTFLAGS`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Walker {
    /// Tests every live word of the stack. It needs nothing from the compiler, and may report stale words.
    ///
    /// A finished call leaves such words behind, so a code cache's `Entry::call`, `call!` and holds erase them as they
    /// return. Each entry learns where its calls leave them, from the first 16 calls of each body and one in about 33,000
    /// after that. An address may still be left by a call that takes an unusual path, by a frame of over 4 KiB, or by a
    /// call that is made by address, as C's are.
    #[default]
    Conservative,
    /// Follows frame pointers from each [`Anchor`](crate::Anchor). JIT code must keep frame pointers, and each call
    /// out of it that may reach a safepoint must push an anchor.
    Precise,
    /// As `Conservative`, but only in frames younger than a stack's oldest [`Anchor::holder`](crate::Anchor::holder): a stack with none holds no
    /// code, whatever words are left on it. Every way into JIT code, an upcall too, must push one, as a code cache's
    /// `Entry::call` then does.
    Bracketed,
}

/// What a walker found on a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Frame {
    /// A JIT frame, found precisely.
    Return(ReturnAddr),
    /// The word of an [`Anchor::marker`](crate::Anchor::marker).
    Marker(u64),
    /// A stack word or register that points into the code range, found conservatively; or the
    /// address in an [`Anchor::holder`](crate::Anchor::holder). For a code cache that has foreign memory, it may point anywhere.
    Word(CodeAddr),
    /// A word that may be the return address of a call with no anchor. Only a code cache's own walks report these. It
    /// lies `depth` bytes below a live frame pointer, or else in a live frame record. `link` counts the records
    /// of its chain, and wraps.
    #[doc(hidden)]
    Unanchored { addr: ReturnAddr, depth: Option<NonZeroU32>, link: u16 },
}

impl Frame {
    /// The code that this frame keeps in use, if any.
    pub fn code(self) -> Option<CodeAddr> {
        match self {
            Self::Return(addr) => Some(addr.call_site()),
            Self::Word(addr) => Some(addr),
            Self::Marker(_) | Self::Unanchored { .. } => None,
        }
    }
}

/// What to look for on each stack, and how.
#[derive(Clone)]
pub(crate) struct Search {
    code: Range<CodeAddr>,
    /// That, or all memory if it looks for pointers.
    wanted: Range<CodeAddr>,
    finds_pointers: bool,
    pub(crate) finds_unanchored: bool,
    walker: Walker,
    needs_copy: bool,
    pub(crate) roots: Option<Arc<RootSearch>>,
}

/// What a search has found on one stack.
#[derive(Default)]
pub(crate) struct Findings {
    pub(crate) frames: Vec<Frame>,
    pub(crate) roots: Vec<Root>,
}

impl Search {
    pub(crate) fn new(code: Range<CodeAddr>, walker: Walker) -> Self {
        let (wanted, needs_copy) = (code.clone(), StackCopy::is_always_needed());
        Self {
            code,
            wanted,
            finds_pointers: false,
            finds_unanchored: false,
            walker,
            needs_copy,
            roots: None,
        }
    }

    pub(crate) fn with(self, pointers: Option<&Pointers>) -> Self {
        Self {
            wanted: Pointers::widen(pointers, &self.code),
            finds_pointers: pointers.is_some(),
            ..self
        }
    }

    /// Whether each of its findings means the same on any stack, and in any order.
    pub(crate) fn finds_only_addresses(&self) -> bool {
        self.roots.is_none() && !self.finds_unanchored
    }

    /// Whether it finds the same addresses as `other`.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        (&self.code, self.finds_pointers, self.walker)
            == (&other.code, other.finds_pointers, other.walker)
    }

    /// As [`collect`](Self::collect), with any roots too.
    ///
    /// # Safety
    /// As for `collect`.
    #[inline]
    pub(crate) unsafe fn examine(&self, slot: &Slot, found: &mut Findings) -> bool {
        if let Some(roots) = &self.roots {
            // SAFETY: the slot is ours.
            unsafe { roots.collect(slot, &mut found.roots) };
            if self.code.is_empty() {
                return false;
            }
        }
        // SAFETY: the slot is ours.
        unsafe { self.collect(slot, &mut found.frames) }
    }

    /// What a copy of a stack's words and registers may hold.
    pub(crate) fn examine_copy(&self, stack: StackId, words: &[usize]) -> Findings {
        let mut roots = Vec::new();
        self.roots.iter().for_each(|it| it.among(stack, words.iter().copied(), &mut roots));
        let frames = words.iter().filter_map(|&word| self.as_frame(word));
        Findings { frames: frames.collect(), roots }
    }

    /// Appends the frames of a stack to `frames`, youngest first. Says whether it is
    /// [divertible](crate::StackInfo::divertible).
    ///
    /// # Safety
    /// The caller owns `slot`, whose `sp` and anchors describe the stack as it is.
    #[inline]
    pub(crate) unsafe fn collect(&self, slot: &Slot, frames: &mut Vec<Frame>) -> bool {
        let first = frames.len();
        // SAFETY: the slot is ours.
        let divertible = unsafe { self.walk(slot, frames) };
        // A model's stack is all of memory, and has only anchors.
        if self.finds_pointers && slot.bounds.get() != StackBounds::ALL {
            // SAFETY: the slot is ours.
            unsafe { self.add_pointers(slot, frames, first) };
        }
        divertible
    }

    /// Completes what the walker has found, from `first` on, with the stack's pointers.
    ///
    /// # Safety
    /// As for `collect`.
    #[inline(never)]
    unsafe fn add_pointers(&self, slot: &Slot, frames: &mut Vec<Frame>, mut first: usize) {
        let (own, has_scanned) = (slot.bounds.get(), self.walker == Walker::Conservative);
        if !has_scanned {
            first = frames.len();
            // SAFETY: the slot is ours.
            unsafe { self.scan(slot, own.high, frames) }.unwrap_or_else(|link| link.abort(slot));
        }
        let is_noise = |word: CodeAddr| match self.code.contains(&word) {
            true => !has_scanned,
            false => own.low.0 < word.0 && word.0 < own.high.0,
        };
        frames.extract_if(first.., |frame| frame.code().is_some_and(is_noise)).for_each(drop);
    }

    /// What the walker itself finds.
    ///
    /// # Safety
    /// As for `collect`.
    #[inline]
    unsafe fn walk(&self, slot: &Slot, frames: &mut Vec<Frame>) -> bool {
        // SAFETY: the slot is ours.
        let stack = unsafe { StackView::of(slot) };
        let mut end = slot.bounds.get().high;
        match self.walker {
            Walker::Conservative => {}
            Walker::Bracketed => {
                let mut oldest = None;
                // With no code to look for, the cursor follows no frame pointer.
                let follow = || {
                    Cursor::new(stack, &(CodeAddr(0)..CodeAddr(0)), slot.anchor()).try_for_each(
                        |found| {
                            if let Found::Held { end: held, .. } = found? {
                                let is_real = slot.bounds.get().contains(held);
                                oldest = oldest.max(Some(if is_real { held } else { end }));
                            }
                            Ok(())
                        },
                    )
                };
                // SAFETY: the slot is ours.
                if unsafe { by_anchors(slot, follow) } {
                    let Some(oldest) = oldest else { return false };
                    end = oldest;
                }
            }
            Walker::Precise => {
                let (before, mut divertible) = (frames.len(), false);
                let follow = || self.follow(stack, slot.anchor(), frames).map(|it| divertible = it);
                // SAFETY: the slot is ours.
                if unsafe { by_anchors(slot, follow) } {
                    if self.finds_unanchored {
                        // SAFETY: the slot is ours.
                        unsafe { unanchored::find(slot, &self.code, frames) };
                    }
                    return divertible;
                }
                frames.truncate(before);
            }
        }
        // SAFETY: the slot is ours.
        unsafe { self.scan(slot, end, frames) }.unwrap_or_else(|link| link.abort(slot));
        false
    }

    /// The conservative walker, as far as `end`.
    ///
    /// # Safety
    /// As for `collect`.
    #[inline]
    unsafe fn scan(
        &self,
        slot: &Slot,
        end: StackAddr,
        frames: &mut Vec<Frame>,
    ) -> Result<(), BadLink> {
        if self.needs_copy {
            // SAFETY: the slot is ours.
            let words = unsafe { StackCopy::of(slot, end) }?;
            frames.extend(words.into_iter().filter_map(|word| self.as_frame(word)));
            return Ok(());
        }
        // SAFETY: the slot is ours.
        let (registers, stack) = unsafe { (slot.registers(), StackView::of(slot)) };
        frames.extend(registers.iter().filter_map(|&word| self.as_frame(word)));
        frames.extend(stack.words(slot.sp()..end)?.filter_map(|word| self.as_frame(word)));
        Ok(())
    }

    /// The precise walker. Says whether every frame could be diverted.
    #[inline]
    pub(crate) fn follow(
        &self,
        stack: StackView,
        anchor: StackAddr,
        frames: &mut Vec<Frame>,
    ) -> Result<bool, BadLink> {
        // Moved out, so that its length stays in a register.
        let (mut frames, home, mut divertible) = (std::mem::take(frames), frames, true);
        let outcome = Cursor::new(stack, &self.code, anchor).try_for_each(|found| {
            match found? {
                Found::Jit(frame) => {
                    divertible &= frame.return_slot().is_some();
                    frames.push(Frame::Return(frame.pc));
                }
                Found::Marker(word) => frames.push(Frame::Marker(word)),
                Found::Held { word, .. } => frames.extend(self.as_frame(word)),
                Found::Roots { .. } => {}
            }
            Ok(())
        });
        *home = frames;
        outcome.map(|()| divertible)
    }

    /// Asks for the first lines that [`collect`](Self::collect) will read.
    ///
    /// # Safety
    /// The caller owns `slot`.
    #[inline]
    pub(crate) unsafe fn prefetch(&self, slot: &Slot) {
        const LINE: usize = 64;
        const LINES: usize = 8;
        let reads_all = self.walker == Walker::Conservative
            || self.finds_pointers
            || self.roots.as_ref().is_some_and(|it| it.maps.is_none());
        let first = if reads_all { slot.sp().0 } else { slot.anchor().0 };
        if first != 0 {
            let (end, offset) = (slot.bounds.get().high.0, slot.copy_offset());
            let lines = (first..end).step_by(LINE).take(LINES);
            lines.for_each(|line| arch::prefetch(line.wrapping_add_signed(offset)));
        }
    }

    /// The frame that `word` stands for, if it is one of those wanted.
    #[inline]
    fn as_frame(&self, word: usize) -> Option<Frame> {
        let addr = CodeAddr(arch::strip_signature(word));
        self.wanted.contains(&addr).then_some(Frame::Word(addr))
    }
}
