//! What a frame that is written in assembly must know of the C convention, and of Windows' unwinder.

use crate::sys::Cleanup;
use std::ffi::{c_int, c_void};

pub(crate) const HOME_SPACE: usize = 32;

macro_rules! per_system {
    (unix: $unix:literal, windows: $windows:literal) => {
        $windows
    };
}
pub(crate) use per_system;

/// A termination handler, which Windows calls only as it unwinds.
///
/// # Safety
/// It is called for a frame that is as `C` asks, and whose frame register has no offset.
pub(crate) unsafe extern "C" fn personality<C: Cleanup>(
    _exception: *mut c_void,
    frame_pointer: *mut c_void,
) -> c_int {
    const CONTINUE_SEARCH: c_int = 1;
    // SAFETY: the caller promises that.
    unsafe { C::run(frame_pointer) };
    CONTINUE_SEARCH
}
