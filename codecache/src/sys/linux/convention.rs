//! What a frame that is written in assembly must know of the C convention, and of an unwinder that reads `.eh_frame`.

#![allow(dead_code, unused_macros, unused_imports, reason = "only x86-64 has two conventions")]

use crate::sys::Cleanup;
use std::ffi::{c_int, c_void};

/// The bytes that a caller reserves for its callee, before the stack arguments.
pub(crate) const HOME_SPACE: usize = 0;

/// Picks this system's line of assembly.
macro_rules! per_system {
    (unix: $unix:literal, windows: $windows:literal) => {
        $unix
    };
}
pub(crate) use per_system;

/// The personality routine of a function that catches nothing, and has `C` run as an unwinder passes it.
///
/// # Safety
/// An unwinder calls it, for a frame that keeps a frame pointer and is as `C` asks.
pub(crate) unsafe extern "C" fn personality<C: Cleanup>(
    _version: c_int,
    actions: c_int,
    _class: u64,
    _exception: *mut c_void,
    context: *mut c_void,
) -> c_int {
    const CLEANUP_PHASE: c_int = 2;
    const CONTINUE_UNWIND: c_int = 8;
    /// DWARF's number for `rbp` or `x29`.
    const FRAME_POINTER: c_int = if cfg!(target_arch = "x86_64") { 6 } else { 29 };
    unsafe extern "C" {
        fn _Unwind_GetGR(context: *mut c_void, register: c_int) -> *mut c_void;
    }
    if actions & CLEANUP_PHASE != 0 {
        // SAFETY: the context is that frame's.
        unsafe { C::run(_Unwind_GetGR(context, FRAME_POINTER)) };
    }
    CONTINUE_UNWIND
}
