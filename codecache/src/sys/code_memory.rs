//! What every system's code memory does in the same way, with the few steps that each provides:
//!
//! | step | it |
//! | --- | --- |
//! | `new`, `range`, `methods` | maps the memory, and says where and how |
//! | `commit`, `release` | readies pages, and gives them back |
//! | `write`, `write_word` | copies in code that nothing runs; lends one word of running code for one store |
//! | `writable`, `is_staged` | lends bytes for longer: those of a second view, or else of a copy that is written to the code afterwards |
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
    /// The offset of a foreign body wraps around.
    #[inline]
    pub(crate) fn address(&self, offset: usize) -> CodeAddr {
        CodeAddr(self.range().start.0.wrapping_add(offset))
    }

    /// Where the byte that is written at `address` runs, if that lies in the writable view.
    pub(crate) fn executable_alias(&self, address: usize) -> Option<usize> {
        let offset = address.checked_sub(self.writable(0).addr().get())?;
        self.range().start.0.checked_add(offset).filter(|&alias| alias < self.range().end.0)
    }

    /// Readies `bytes` to be lent, so that they read as the code does.
    ///
    /// # Safety
    /// They lie in an extent that is not free, and nobody else writes them.
    pub(crate) unsafe fn stage(&self, bytes: Range<usize>) {
        if self.is_staged() {
            let code = std::ptr::with_exposed_provenance(self.address(bytes.start).0);
            // SAFETY: executable memory is readable, and is apart from its copy.
            unsafe {
                self.writable(bytes.start).as_ptr().copy_from_nonoverlapping(code, bytes.len())
            };
        }
    }

    /// What has been written to `bytes` while they were lent.
    ///
    /// # Safety
    /// As for `stage`, for as long as the result lives.
    pub(crate) unsafe fn staged(&self, bytes: Range<usize>) -> &[u8] {
        // SAFETY: they lie in the view, and do not change.
        unsafe { std::slice::from_raw_parts(self.writable(bytes.start).as_ptr(), bytes.len()) }
    }

    /// Replaces `bytes` in one store, so that a core which runs or reads them sees all the old or all the new.
    /// Says whether they differed.
    ///
    /// # Safety
    /// They lie within an aligned word of an extent that is not free, and nobody else writes them.
    pub(crate) unsafe fn replace(&self, offset: usize, bytes: &[u8]) -> Result<bool, Error> {
        self.ensure_not_forked()?;
        let word = std::ptr::with_exposed_provenance::<AtomicU64>(self.address(offset & !7).0);
        let changed = |old: u64| {
            let mut new = old.to_ne_bytes();
            new[offset % 8..][..bytes.len()].copy_from_slice(bytes);
            Some(u64::from_ne_bytes(new)).filter(|&new| new != old)
        };
        // SAFETY: it is aligned and readable. Relaxed: nobody else is writing our part of it.
        let differs = changed(unsafe { &*word }.load(Relaxed)).is_some();
        if differs {
            // Its partner is the code's own load, which then sees what a new data word points at.
            let store = |word: &AtomicU64| _ = word.fetch_update(Release, Relaxed, changed);
            // SAFETY: the caller has said so.
            unsafe { self.write_word(offset & !7, store) }?;
        }
        Ok(differs)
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
