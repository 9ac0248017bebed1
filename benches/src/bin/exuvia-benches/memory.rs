//! The state of the memory that a run is given.
//!
//! A virtual machine may hand free memory back to its host after some seconds, and the first touch then costs ten times
//! as much. Left to chance, that would favour whichever job follows a large one.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result};

/// Linux hands back a sixteenth of its free memory every two seconds.
pub(crate) const TIME_TO_GO_IDLE: Duration = Duration::from_secs(8);
/// A job that needs less than this finds it among what was last freed.
pub(crate) const LEAST_TO_TOUCH: u64 = 64 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Memory {
    /// Another process has just touched as much as the job needs, and ended.
    JustUsed,
    /// Nothing has run for [`TIME_TO_GO_IDLE`].
    Idle,
}

/// For a process of its own, since a child's peak memory is never less than its parent's.
pub(crate) fn touch(bytes: usize) -> Result<()> {
    let (access, kind) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the mapping is new.
    let start = unsafe { libc::mmap(std::ptr::null_mut(), bytes, access, kind, -1, 0) };
    if start == libc::MAP_FAILED {
        return Err(io::Error::last_os_error()).context("mmap");
    }
    // SAFETY: it is advice on our own mapping. Where it is refused, touching only takes longer.
    unsafe { libc::madvise(start, bytes, libc::MADV_HUGEPAGE) };
    for offset in (0..bytes).step_by(4096) {
        // SAFETY: the byte is in the mapping.
        unsafe { start.cast::<u8>().add(offset).write_volatile(1) };
    }
    Ok(())
}
