//! x86-64.

use stackwalk::CodeAddr;
use std::ops::Range;

/// Four `int3`.
pub(crate) const TRAP: [u8; 4] = [0xcc; 4];

/// Instruction caches are coherent here, across aliases too.
///
/// # Safety
/// `code` is mapped.
pub(crate) unsafe fn flush_instruction_cache(_code: Range<CodeAddr>) {}

/// `fn() -> u8 { value }`: `mov al, value; ret`.
pub(crate) fn returning(value: u8) -> [u8; 3] {
    [0xb0, value, 0xc3]
}
