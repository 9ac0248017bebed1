//! What each system's code memory writes in the same way.

use crate::arch;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

impl super::CodeMemory {
    /// Where the byte that is written at `address` runs, if that lies in the writable view.
    pub(crate) fn executable_alias(&self, address: usize) -> Option<usize> {
        let offset = address.checked_sub(self.writable(0)?.addr().get())?;
        self.range().start.0.checked_add(offset).filter(|&alias| alias < self.range().end.0)
    }
}

/// Traps for all of `range`, each on an instruction boundary, in runs that each have their offset.
#[cfg_attr(loom, allow(dead_code))]
pub(super) fn traps(range: Range<usize>) -> impl Iterator<Item = (usize, &'static [u8])> {
    const RUN: usize = 1024;
    static TRAPS: [[u8; 4]; RUN / 4 + 1] = [arch::TRAP; _];
    let run =
        move |offset| (offset, &TRAPS.as_flattened()[offset % 4..][..RUN.min(range.end - offset)]);
    (range.start..range.end).step_by(RUN).map(run)
}

/// What `word` becomes with `bytes` at `at`, unless it has them. Nobody else is writing it.
#[cfg_attr(loom, allow(dead_code))]
pub(super) fn spliced(word: &AtomicU64, at: usize, bytes: &[u8]) -> Option<u64> {
    let old = word.load(Relaxed).to_ne_bytes();
    let mut new = old;
    new[at..][..bytes.len()].copy_from_slice(bytes);
    (new != old).then(|| u64::from_ne_bytes(new))
}
