//! How an unwinder that reads `.eh_frame` passes the exit.

use super::FRAME_REGISTERS;
use crate::glue::exit;
use std::ffi::{c_int, c_void};

/// The bytes that a caller reserves for its callee, before the stack arguments.
#[cfg(target_arch = "x86_64")]
pub(super) const HOME_SPACE: usize = 0;

/// Picks this system's line of assembly.
#[cfg(target_arch = "x86_64")]
macro_rules! per_system {
    (unix: $unix:literal, windows: $windows:literal) => {
        $unix
    };
}
#[cfg(target_arch = "x86_64")]
pub(super) use per_system;

/// # Safety
/// An unwinder calls it for a frame of the exit.
pub(super) unsafe extern "C" fn personality(
    _version: c_int,
    actions: c_int,
    _class: u64,
    _exception: *mut c_void,
    context: *mut c_void,
) -> c_int {
    const CLEANUP_PHASE: c_int = 2;
    const CONTINUE_UNWIND: c_int = 8;
    // DWARF numbers `rbp` otherwise than instructions do.
    const FRAME_POINTER: usize = if cfg!(target_arch = "x86_64") { 6 } else { FRAME_REGISTERS[0] };
    unsafe extern "C" {
        fn _Unwind_GetGR(context: *mut c_void, register: c_int) -> *mut exit::FrameRecord;
    }
    if actions & CLEANUP_PHASE != 0 {
        // SAFETY: the exit is in its call of the host, the only one that unwinds.
        unsafe { exit::unwind(_Unwind_GetGR(context, FRAME_POINTER as c_int)) };
    }
    CONTINUE_UNWIND
}
