//! Looking for JIT frames that no anchor leads to.
//!
//! A call that has returned leaves a whole chain of frame records behind, so a chain proves nothing by being consistent.
//! Only one that begins at a live frame pointer is followed: the one that the stack was left with, or an anchor's. A host
//! function that keeps no frame record leaves that register alone, so the chain passes over it. One that uses the
//! register for something else ends the chain, and hides the frames up to the next anchor.
//!
//! ```text
//!   older   | JIT frame record |  <- the chain leads here
//!           | its locals       |  } `depth` bytes, which the function's prologue must bear out
//!           | return address   |
//!   younger | host frames      |  with no frame records
//! ```

use super::copy::StackCopy;
use super::cursor::{Cursor, Found, StackView};
use super::search::Frame;
use crate::addr::{CodeAddr, ReturnAddr, StackAddr, WORD};
use crate::stack::Slot;
use crate::{arch, sys};
use std::num::NonZeroU32;
use std::ops::Range;

/// Appends a [`Frame::Unanchored`] for each word that a live chain of frame records takes for a return address into
/// `code`, though the precise walker has not.
///
/// # Safety
/// The caller owns `slot`, whose `sp` and anchors describe the stack as it is.
#[inline(never)]
pub(super) unsafe fn find(slot: &Slot, code: &Range<CodeAddr>, frames: &mut Vec<Frame>) {
    // SAFETY: the slot is ours.
    let (stack, copied) = unsafe { (StackView::of(slot), slot.copied_frames()) };
    let anchored = Cursor::new(stack, code, slot.anchor()).filter_map(|found| match found {
        Ok(Found::Jit(frame)) => Some(frame.fp),
        _ => None,
    });
    let mut anchored = Vec::from_iter(anchored);
    anchored.sort_unstable();
    let chains = Chains { stack, sp: slot.sp(), copied, code, anchored: &anchored };
    // SAFETY: the slot is ours.
    let youngest = unsafe { last_frame_pointer(slot) };
    sys::unreported(|| {
        let mut reached = chains.sp;
        for &fp in youngest.iter().chain(&anchored) {
            reached = chains.follow(reached, fp, frames);
        }
    });
}

/// The frame pointer that the stack was left with.
///
/// # Safety
/// As for `find`.
unsafe fn last_frame_pointer(slot: &Slot) -> Option<StackAddr> {
    let (sp, high) = (slot.sp(), slot.bounds.get().high);
    // SAFETY: the slot is ours.
    let (stack, registers, copied) =
        unsafe { (StackView::of(slot), slot.registers(), slot.copied_frames()) };
    match registers {
        &[_, fp] if copied.is_empty() => Some(StackAddr(fp)),
        _ if StackCopy::is_always_needed() => {
            // SAFETY: the slot is ours.
            arch::spilled_frame_pointer(sp, unsafe { StackCopy::of(slot, high) }.ok()?)
        }
        [] => arch::spilled_frame_pointer(sp, stack.words(sp..high).ok()?),
        _ => arch::spilled_frame_pointer(sp, copied.iter().copied()),
    }
}

struct Chains<'a> {
    stack: StackView,
    sp: StackAddr,
    /// The words from `sp` on as they were, if their frames may have returned since.
    copied: &'a [usize],
    code: &'a Range<CodeAddr>,
    /// The frame pointers of the frames that the precise walker finds, in order.
    anchored: &'a [StackAddr],
}

impl Chains<'_> {
    fn read(&self, addr: usize) -> Option<usize> {
        let [word] = self.stack.read("frame pointer", StackAddr(addr)).ok()?;
        Some(self.copied.get((addr - self.sp.0) / WORD).copied().unwrap_or(word))
    }

    fn as_return_address(&self, word: usize) -> Option<ReturnAddr> {
        let addr = ReturnAddr(arch::strip_signature(word));
        (self.code.start.0 < addr.0 && addr.0 <= self.code.end.0).then_some(addr)
    }

    /// Follows the chain from `fp`, unless that is younger than `reached`. Gives the end of its last record.
    fn follow(
        &self,
        mut reached: StackAddr,
        mut fp: StackAddr,
        frames: &mut Vec<Frame>,
    ) -> StackAddr {
        let (mut pc, mut link) = (None, 0_u16);
        while reached <= fp
            && let Some(older) = self.read(fp.0)
            && let Some(word) = self.read(fp.0 + WORD)
        {
            match pc {
                _ if self.anchored.binary_search(&fp).is_ok() => {}
                Some(addr) => frames.push(Frame::Unanchored { addr, depth: None, link }),
                None => self.search_frame(reached..fp, link, frames),
            }
            (reached, pc) = (StackAddr(fp.0 + 2 * WORD), self.as_return_address(word));
            (fp, link) = (StackAddr(older), link.wrapping_add(1));
        }
        reached
    }

    /// The frame whose record lies just past `gap` may be a JIT frame whose callee has made none. Its return address is
    /// then among those words.
    fn search_frame(&self, gap: Range<StackAddr>, link: u16, frames: &mut Vec<Frame>) {
        let (mut at, fp, mut younger) = (gap.start.0, gap.end, 0);
        while at < fp.0
            && let Some(word) = self.read(at)
        {
            // A record that is off the chain was made by a call that has returned.
            if younger != fp.0
                && let Some(addr) = self.as_return_address(word)
                && let Ok(depth @ Some(_)) = u32::try_from(fp.0 - at).map(NonZeroU32::new)
            {
                frames.push(Frame::Unanchored { addr, depth, link });
            }
            (at, younger) = (at + WORD, word);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::stack::pretend::Pretend;

    #[test]
    fn chain_gives_the_return_addresses_in_its_records_and_between_those_of_the_host() {
        let (memory, code) = (Pretend::new(16), CodeAddr(1000)..CodeAddr(1100));
        memory.write(0, &[0, 1010, 0, 0]);
        memory.write(4, &[memory.at(8).0, 1020, 1030, 1031]);
        memory.write(8, &[memory.at(12).0, 2000, 1100, 1000]);
        memory.write(12, &[0, 0]);
        // SAFETY: the slot is ours.
        let (stack, sp) = (unsafe { StackView::of(&memory.slot) }, memory.at(0));
        // The youngest frames have returned since they were copied.
        let (chains, mut frames) =
            (Chains { stack, sp, copied: &[0, 1011], code: &code, anchored: &[] }, Vec::new());
        assert_eq!(chains.follow(sp, memory.at(4), &mut frames), memory.at(14));
        let frame = |(addr, depth, link)| Frame::Unanchored {
            addr: ReturnAddr(addr),
            depth: NonZeroU32::new(depth),
            link,
        };
        assert_eq!(frames, [(1011, 24, 0), (1020, 0, 1), (1100, 16, 2)].map(frame));
    }

    #[test]
    fn frame_pointer_is_found_in_a_copy_of_two_words_and_in_saved_registers() {
        let memory = Pretend::new(8);
        memory.write(2, &[640, !memory.at(2).0]);
        memory.leave_with_copy(2);
        // SAFETY: the slot is ours.
        unsafe {
            assert_eq!(last_frame_pointer(&memory.slot), Some(StackAddr(640)));
            memory.slot.leave_here();
            assert_eq!(
                last_frame_pointer(&memory.slot),
                Some(StackAddr(memory.slot.registers()[1]))
            );
        }
    }
}
