//! Whether the return address that an anchor points at may be replaced. A signed one may not.

use crate::addr::{StackAddr, WORD};
use crate::arch::{self, signing};
use crate::sys;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Whether the function that has saved its return address at `slot` may check a signature as it returns.
///
/// # Safety
/// That function is the caller, or has a frame that is older than the caller's on the same stack.
#[inline(never)]
pub(super) unsafe fn may_be_signed(slot: StackAddr) -> bool {
    // SAFETY: it is a word of a live frame.
    let word = unsafe { arch::read_word(slot.0) };
    if arch::strip_signature(word) != word {
        return true;
    }
    // The oldest frame record that is younger than the slot returns into that function.
    let (mut record, mut lowest, mut owner) =
        (signing::frame_pointer(), arch::stack_pointer().0, None);
    while (lowest..slot.0 - WORD).contains(&record) && record.is_multiple_of(WORD) {
        // SAFETY: both words lie between our stack pointer and the slot.
        let [older, pc] = [record, record + WORD].map(|addr| unsafe { arch::read_word(addr) });
        (lowest, record, owner) = (record + 2 * WORD, older, Some(arch::strip_signature(pc)));
    }
    !owner.is_some_and(returns_unchecked)
}

/// A function with no frame pointer can make `pc` any number, so the first reading of a path is by system calls.
fn returns_unchecked(pc: usize) -> bool {
    /// Addresses whose path has been read. Relaxed: each stands alone.
    static READ: [AtomicUsize; 256] = [const { AtomicUsize::new(0) }; _];

    let instruction_in = |word: usize, at: usize| (word >> (at % WORD * 8)) as u32;
    let known = &READ[pc / 4 % READ.len()];
    if pc != 0 && known.load(Relaxed) == pc {
        // SAFETY: it is code, and a frame of this thread will return to it.
        let fetch =
            |at: usize| Some(instruction_in(unsafe { arch::read_word(at & !(WORD - 1)) }, at));
        return signing::returns_unchecked(pc, fetch);
    }
    let (mut word, mut is_readable) = ([0], true);
    let is_unchecked = signing::returns_unchecked(pc, |at| {
        is_readable = sys::try_read(at & !(WORD - 1), &mut word);
        is_readable.then(|| instruction_in(word[0], at))
    });
    if is_readable {
        known.store(pc, Relaxed);
    }
    is_unchecked
}
