//! What every system's code memory does in the same way, with the few steps that each provides:
//!
//! | step | it |
//! | --- | --- |
//! | `new`, `range`, `methods` | maps the memory, and says where and how |
//! | `commit`, `release` | readies pages, and gives them back |
//! | `write`, `write_word` | copies in code that nothing runs; lends one word of running code for one store |
//! | `writable` | lends bytes for longer, if there is a second view. Otherwise a region is staged on the heap |
//! | `make_visible` | has every core drop what it fetched there before |
//!
//! Only the two writes store into code, so a system that makes code writable for one thread at a time does so in them.

use super::native::CodeMemory;
use crate::arch;
use crate::error::Error;
use stackwalk::CodeAddr;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

impl CodeMemory {
    #[inline]
    pub(crate) fn address(&self, offset: usize) -> CodeAddr {
        CodeAddr(self.range().start.0 + offset)
    }

    /// Where the byte that is written at `address` runs, if that lies in the writable view.
    pub(crate) fn executable_alias(&self, address: usize) -> Option<usize> {
        let offset = address.checked_sub(self.writable(0)?.addr().get())?;
        self.range().start.0.checked_add(offset).filter(|&alias| alias < self.range().end.0)
    }

    /// Replaces `bytes` in one store, so that a core which runs or reads them sees all the old or all the new.
    /// Says whether they differed.
    ///
    /// # Safety
    /// They lie within an aligned word of an extent that is not free, and no other call of this overlaps.
    pub(crate) unsafe fn replace(&self, offset: usize, bytes: &[u8]) -> Result<bool, Error> {
        self.ensure_not_forked()?;
        let word = std::ptr::with_exposed_provenance::<AtomicU64>(self.address(offset & !7).0);
        // SAFETY: it is aligned and readable. Relaxed: nobody else is writing it.
        let old = unsafe { &*word }.load(Relaxed).to_ne_bytes();
        let mut new = old;
        new[offset % 8..][..bytes.len()].copy_from_slice(bytes);
        if new != old {
            // Its partner is the code's own load, which then sees what a new data word points at.
            let store = |word: &AtomicU64| word.store(u64::from_ne_bytes(new), Release);
            // SAFETY: the caller has said so.
            unsafe { self.write_word(offset & !7, store) }?;
        }
        Ok(new != old)
    }

    /// Fills `range` with traps, each on an instruction boundary.
    ///
    /// # Safety
    /// As for `write`.
    pub(crate) unsafe fn fill_with_traps(&self, range: Range<usize>) -> Result<(), Error> {
        const RUN: usize = 1024;
        static TRAPS: [[u8; 4]; RUN / 4 + 1] = [arch::TRAP; _];
        for offset in range.clone().step_by(RUN) {
            let run = &TRAPS.as_flattened()[offset % 4..][..RUN.min(range.end - offset)];
            // SAFETY: it is part of `range`.
            unsafe { self.write(offset, run) }?;
        }
        self.flush(range);
        Ok(())
    }

    /// The processor's own share of making code visible.
    pub(super) fn flush(&self, bytes: Range<usize>) {
        // SAFETY: every extent lies within the view.
        unsafe {
            arch::flush_instruction_cache(self.address(bytes.start)..self.address(bytes.end))
        };
    }
}
