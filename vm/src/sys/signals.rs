//! The signal mask, which a thread inherits from its creator and a process from its launcher.

use std::{mem, ptr};

/// Lets signal `number` reach the calling thread.
pub(crate) fn unblock_signal(number: i32) {
    // SAFETY: all zeros is an empty set, and it is valid for both calls.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigaddset(&raw mut set, number);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const set, ptr::null_mut());
    }
}
