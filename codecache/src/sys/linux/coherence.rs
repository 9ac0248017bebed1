//! Keeping every core, and any emulator, from running what lay at an address before (rule 14).
//!
//! That is usually a `membarrier`. There are two substitutes:
//!
//! - If `membarrier` is refused, each new body's pages are dropped from the page tables, so that the kernel flushes the
//!   cores that have used them.
//! - A tool that translates code may miss writes through the second view. A new cache tests for that by replacing a
//!   function and calling it. It then uses a memfd, and maps each new body's pages anew. With no memfd, it makes those
//!   pages writable for a moment instead.
//!
//! That last case is one exception to rule 14's ban on writable code. The other is a patch or a rewrite in a `debuggable`
//! cache, which has no second view.

use super::check;
use super::memory::{CodeMemory, page_size};
use super::views::EXECUTABLE;
use crate::arch;
use crate::error::Error;
use crate::stats::Coherence;
use crate::sys::Fetched;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

/// Once a process has a second thread, registering waits some ten milliseconds for the kernel. So it is done
/// as the program is loaded. A failure shows again when a cache is made.
#[used]
#[unsafe(link_section = ".init_array")]
static REGISTER_AT_LOAD: extern "C" fn() = {
    extern "C" fn register_at_load() {
        let _ = register();
    }
    register_at_load
};

fn register() -> Result<(), Error> {
    membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_SYNC_CORE)
}

fn membarrier(command: libc::c_int) -> Result<(), Error> {
    // SAFETY: the call takes no pointer.
    check("membarrier", unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) })
}

impl CodeMemory {
    pub(super) fn coherence(&self) -> Coherence {
        match (self.is_translated, self.lacks_membarrier.load(Relaxed)) {
            (true, _) => Coherence::Remapping,
            (false, true) => Coherence::Unmapping,
            (false, false) => Coherence::Membarrier,
        }
    }

    /// Tools that translate code miss a write through another mapping. There are too many to know by name,
    /// so this replaces a function, in the bytes before the first body, and looks at which one runs.
    pub(super) fn choose_coherence(&mut self) -> Result<(), Error> {
        let _shows_at_its_first_use = register();
        self.is_translated = !self.runs_what_is_written()?;
        if self.is_translated && !self.runs_what_is_written()? {
            let cause =
                io::Error::other("this emulator goes on running code that has been replaced");
            return Err(Error::Os { call: "mmap", cause });
        }
        if !self.is_translated {
            *self.file.lock() = None;
        }
        // SAFETY: nobody else knows this memory yet.
        let _ = unsafe { self.release(0..page_size()) };
        Ok(())
    }

    fn runs_what_is_written(&self) -> Result<bool, Error> {
        /// Enough for a tool that interprets at first to translate.
        const CALLS: usize = 100;
        let mut is_right = true;
        for value in [1, 2] {
            let code = arch::returning(value);
            // SAFETY: nobody else knows this memory yet.
            unsafe { self.write(0, &code) }?;
            self.make_visible(std::iter::once(0..code.len()), Fetched::OldBytes)?;
            // SAFETY: that function is there, or else the one before it.
            let function: extern "C" fn() -> u8 =
                unsafe { std::mem::transmute(self.views.executable.at(0)) };
            is_right &= (0..CALLS).all(|_| function() == value);
        }
        Ok(is_right)
    }

    /// Makes every core drop the instructions that it has fetched from `extents`. The substitutes for `membarrier`
    /// reach only the pages that they are given, so they are never left out.
    pub(crate) fn make_visible(
        &self,
        mut extents: impl Iterator<Item = Range<usize>> + Clone,
        fetched: Fetched,
    ) -> Result<(), Error> {
        self.ensure_writable()?;
        for bytes in extents.clone() {
            self.note_change(bytes.clone());
            self.flush(bytes.clone());
            self.dump(bytes);
        }
        let mut missing = None;
        if self.coherence() == Coherence::Membarrier {
            if fetched == Fetched::Nothing {
                return Ok(());
            }
            // A filter may have been installed since the last time.
            match membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE) {
                Err(error) if self.views.writable.is_some() => missing = Some(error),
                outcome => return outcome,
            }
        }
        let page = page_size();
        let outcome = extents.try_for_each(|it| {
            self.map_afresh(it.start / page * page..it.end.next_multiple_of(page))
        });
        match (missing, outcome) {
            (Some(first), Err(second)) => {
                Err(first.and(format_args!("unmapping cannot take its place: {second}")))
            }
            (Some(_), Ok(())) => {
                // Relaxed: either way is safe at any time.
                self.lacks_membarrier.store(true, Relaxed);
                Ok(())
            }
            (None, outcome) => outcome,
        }
    }

    fn map_afresh(&self, pages: Range<usize>) -> Result<(), Error> {
        let view = &self.views.executable;
        if !self.is_translated {
            // SAFETY: the view is shared, so its bytes stay and are only mapped again.
            return unsafe { view.advise(pages, libc::MADV_DONTNEED) };
        }
        match &*self.file.lock() {
            Some(file) => {
                // SAFETY: it is the view of that file.
                unsafe { view.remap(pages.clone(), file) }?;
                self.keep_from_children(view, pages)
            }
            // A tool drops its translations of a page that may be written. Nothing here runs it directly.
            // SAFETY: both protections let it be read and run.
            None => [EXECUTABLE | libc::PROT_WRITE, EXECUTABLE]
                .into_iter()
                .try_for_each(|it| unsafe { view.protect(pages.clone(), it) }),
        }
    }
}
