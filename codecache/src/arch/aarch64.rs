//! aarch64.

use stackwalk::CodeAddr;
use std::ffi::c_char;
use std::ops::Range;

pub(crate) const INSTRUCTION_ALIGNMENT: usize = 4;

/// A core may keep what it has fetched, from any executable page, until its own next context synchronisation.
pub(crate) const FETCH_SEES_STORES: bool = false;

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

/// `ldr x16, . + 8; br x16`, and then the target. The ABI leaves `x16` free between a call and its callee.
pub(crate) fn veneer(target: usize) -> [u8; super::VENEER_LEN] {
    super::halves(0xd61f_0200_5800_0050_u64.to_le_bytes(), target.to_le_bytes())
}

pub(crate) const PAD_ENTRY: usize = 8;

/// The landing's address, and then a call of it that changes only the link register:
/// `ldr x30, . - 8; blr x30`.
pub(crate) fn pad(landing: CodeAddr) -> [u8; super::PAD_LEN] {
    super::halves(landing.0.to_le_bytes(), 0xd63f_03c0_58ff_ffde_u64.to_le_bytes())
}

/// Jumps to `target` with `word` in `x16`: `nop; ldr x16, . + 12; ldr x17, . + 16; br x17`, and then those two.
pub(crate) fn jump_with(word: usize, target: CodeAddr) -> [u8; super::JUMP_WITH_LEN] {
    let code = [0xd503_201f_u32, 0x5800_0070, 0x5800_0091, 0xd61f_0220].map(u32::to_le_bytes);
    let code = [code.as_flattened(), &word.to_le_bytes(), &target.0.to_le_bytes()];
    code.concat().try_into().expect("it has one length")
}

/// A `bl` or `b`. They are among the few instructions that may be replaced while another core runs them.
#[derive(Clone, Copy)]
pub(crate) struct Branch {
    /// Where the instruction lies.
    pub(crate) field: usize,
    opcode: u32,
}

impl Branch {
    pub(crate) const LEN: usize = 4;
    const DISPLACEMENT: u32 = (1 << 26) - 1;

    /// The one that `code` begins with, at the address `at`.
    pub(crate) fn decode(code: &[u8], at: usize) -> Result<Self, &'static str> {
        match code.first_chunk().map(|&word| u32::from_le_bytes(word) & !Self::DISPLACEMENT) {
            _ if !at.is_multiple_of(4) => Err("it is not at a multiple of 4 bytes"),
            Some(opcode @ (0x9400_0000 | 0x1400_0000)) => Ok(Self { field: at, opcode }),
            _ => Err("no `bl` or `b` has been written there"),
        }
    }

    /// The four bytes of `field` that lead to `target`, if that is in reach.
    pub(crate) fn to(self, target: usize) -> Option<[u8; 4]> {
        let distance = target.wrapping_sub(self.field).cast_signed();
        let word = self.opcode | (distance >> 2) as u32 & Self::DISPLACEMENT;
        matches!(distance >> 27, 0 | -1).then_some(word.to_le_bytes())
    }
}

/// A call stores nothing here. Its callee keeps the return address in a frame record.
pub(crate) fn depth_of_return_address(_code: &[u8]) -> Option<usize> {
    None
}
