//! A fence on every thread of the process, so that a thread which runs often needs none of its own.

use super::{Refused, check};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, fence};

const UNKNOWN: u8 = 0;
const WORKS: u8 = 1;
const REFUSED: u8 = 2;

/// Relaxed: whoever relies on the answer publishes its record under a lock, which the walker takes first.
static MEMBARRIER: AtomicU8 = AtomicU8::new(UNKNOWN);

fn membarrier(command: libc::c_int) -> Result<(), Refused> {
    // SAFETY: it takes no pointer.
    check("membarrier", unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) })
}

/// Whether [`fence_others`] does so. If not, it is only the caller's own fence.
pub(crate) fn can_fence_others() -> bool {
    if MEMBARRIER.load(Relaxed) == UNKNOWN {
        // A forked child inherits the registration.
        let works = membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)
            .and_then(|()| membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED));
        let found = if works.is_ok() { WORKS } else { REFUSED };
        let _first_counts = MEMBARRIER.compare_exchange(UNKNOWN, found, Relaxed, Relaxed);
    }
    MEMBARRIER.load(Relaxed) == WORKS
}

/// Has the effect of a full fence, at some moment of the call, on each thread.
pub(crate) fn fence_others() -> Result<(), Refused> {
    fence(SeqCst);
    if can_fence_others() { membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) } else { Ok(()) }
}
