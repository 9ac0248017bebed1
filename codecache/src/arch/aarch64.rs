//! aarch64.

use stackwalk::CodeAddr;
use std::ffi::c_char;
use std::ops::Range;

/// `brk #0`.
pub(crate) const TRAP: [u8; 4] = 0xd420_0000_u32.to_le_bytes();

/// Cleans the data cache and invalidates every core's instruction cache for `code`. Data caches are
/// physically tagged, so this covers bytes written through another view.
///
/// # Safety
/// `code` is mapped.
pub(crate) unsafe fn flush_instruction_cache(code: Range<CodeAddr>) {
    unsafe extern "C" {
        /// The compiler runtime's, which reads the line sizes from `CTR_EL0`.
        fn __clear_cache(start: *mut c_char, end: *mut c_char);
    }
    // SAFETY: the range is mapped, and nothing in it is changed.
    unsafe { __clear_cache(code.start.0 as *mut c_char, code.end.0 as *mut c_char) }
}

/// `fn() -> u8 { value }`: `movz w0, value; ret`.
pub(crate) fn returning(value: u8) -> [u8; 8] {
    (0xd65f_03c0_5280_0000 | u64::from(value) << 5).to_le_bytes()
}
