//! Results.

use crate::failure;
use std::ffi::c_char;

/// A later version may add more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum exuvia_status {
    EXUVIA_OK = 0,
    /// A handle is null, has been freed, or is of another kind.
    EXUVIA_BAD_HANDLE = 1,
    /// Another argument is null, out of range or of another cache.
    EXUVIA_BAD_ARGUMENT = 2,
    /// The call cannot be made now, or by this thread.
    EXUVIA_BAD_STATE = 3,
    /// There is no room for the code, its pads, a stack or a handle.
    EXUVIA_FULL = 4,
    /// The body has been freed or invalidated.
    EXUVIA_FREED = 5,
    /// A thread could not be examined by the deadline, or left a scan open. Nothing was freed.
    EXUVIA_TIMED_OUT = 6,
    /// The cache or region belongs to this process's parent.
    EXUVIA_FORKED = 7,
    /// A system call failed, or the unwinder cannot take an .eh_frame.
    EXUVIA_SYSTEM = 8,
    /// A bug in Exuvia. The cache should not be used again.
    EXUVIA_INTERNAL = 9,
}

/// Why this thread's last failed call failed. It is never null, and is good until the next failure on this thread:
/// a fiber reads it before it switches.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_last_error() -> *const c_char {
    failure::message()
}

/// Prints exuvia_last_error and aborts, unless `status` is EXUVIA_OK.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_check(status: exuvia_status) {
    if status != exuvia_status::EXUVIA_OK {
        failure::abort()
    }
}

/// That of this header, as major * 1000000 + minor * 1000 + patch.
pub const EXUVIA_VERSION: u32 = 1000;

/// That of the library. It serves any program whose EXUVIA_VERSION is no higher.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_version() -> u32 {
    EXUVIA_VERSION
}
