//! The caller's frames, as the unwinder that a panic would use finds them.

use std::ffi::{c_int, c_void};
use std::ops::ControlFlow;
use std::ptr;

use stackwalk::StackAddr;

use crate::sys::{Frame, Handlers};

type Visit<'a> = &'a mut dyn FnMut(Frame) -> ControlFlow<()>;

// libgcc and LLVM's libunwind both have these, and the standard library links one of them.
unsafe extern "C-unwind" {
    fn _Unwind_Backtrace(
        step: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int,
        argument: *mut c_void,
    ) -> c_int;
}
unsafe extern "C" {
    fn _Unwind_GetIP(context: *mut c_void) -> usize;
    fn _Unwind_GetCFA(context: *mut c_void) -> usize;
    fn _Unwind_GetRegionStart(context: *mut c_void) -> usize;
    fn _Unwind_GetLanguageSpecificData(context: *mut c_void) -> *const u8;
    fn _Unwind_Find_FDE(pc: usize, bases: *mut [usize; 3]) -> *const [u32; 4];
}

/// Visits them youngest first, and stops at one that has no unwind information.
pub(crate) fn for_each_frame(mut visit: Visit<'_>) {
    // SAFETY: `step` takes the argument for what it is.
    unsafe { _Unwind_Backtrace(step, (&raw mut visit).cast()) };
}

unsafe extern "C" fn step(context: *mut c_void, visit: *mut c_void) -> c_int {
    const NO_REASON: c_int = 0;
    const NORMAL_STOP: c_int = 4;
    // SAFETY: the unwinder passes its context and our argument. The frame is live, and so is its code.
    let flow = unsafe {
        let (pc, table) = (_Unwind_GetIP(context), _Unwind_GetLanguageSpecificData(context));
        let handlers = if table.is_null() {
            Handlers::None
        } else {
            let start = _Unwind_GetRegionStart(context);
            Handlers::Table { table, call: pc - 1 - start, code: code_from(start) }
        };
        (*visit.cast::<Visit<'_>>())(Frame { sp: StackAddr(_Unwind_GetCFA(context)), handlers })
    };
    if flow.is_continue() { NO_REASON } else { NORMAL_STOP }
}

/// The function at `start`, if its frame description has 32-bit relative addresses, as all of rustc's do.
///
/// # Safety
/// It has a frame on this stack.
unsafe fn code_from(start: usize) -> *const [u8] {
    // SAFETY: every description has at least these fields, and lasts as long as its function.
    unsafe {
        let description = _Unwind_Find_FDE(start, &mut [0; 3]);
        if !description.is_null() {
            let [_length, _common_entry, offset, len] = description.read_unaligned();
            if (description.addr() + 8).wrapping_add_signed(offset.cast_signed() as isize) == start
            {
                return ptr::slice_from_raw_parts(
                    ptr::with_exposed_provenance(start),
                    len as usize,
                );
            }
        }
    }
    &[]
}
