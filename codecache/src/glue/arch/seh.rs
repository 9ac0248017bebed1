//! How Windows' unwinder passes the exit.

use crate::glue::exit;
use std::ffi::{c_int, c_void};

/// The bytes that a caller reserves for its callee, before the stack arguments.
pub(super) const HOME_SPACE: usize = 32;

/// Picks this system's line of assembly.
macro_rules! per_system {
    (unix: $unix:literal, windows: $windows:literal) => {
        $windows
    };
}
pub(super) use per_system;

/// A termination handler, which Windows calls only as it unwinds.
///
/// # Safety
/// It is called for a frame of the exit, whose frame pointer is `frame`.
pub(super) unsafe extern "C" fn personality(
    _exception: *mut c_void,
    frame: *mut exit::FrameRecord,
) -> c_int {
    const CONTINUE_SEARCH: c_int = 1;
    // SAFETY: the exit is in its call of the host, the only one that unwinds.
    unsafe { exit::unwind(frame) };
    CONTINUE_SEARCH
}
