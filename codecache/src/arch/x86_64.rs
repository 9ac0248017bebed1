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
