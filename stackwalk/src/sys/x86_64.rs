//! What each system's interrupted thread has in common on x86-64.

use super::Caller;

/// Where `fxsave` puts the x87 or MMX registers, and the XMM ones.
pub(super) const LEGACY_REGISTERS: std::ops::Range<usize> = 32..416;

/// # Safety
/// The instruction at `pc` and the word at `sp` must be readable.
pub(super) unsafe fn caller(pc: usize, sp: usize, fp: usize) -> Caller {
    const ENDBR64: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
    const PUSH_RBP: &[u8] = &[0x55];
    const MOV_RBP_RSP: &[u8] = &[0x48, 0x89, 0xe5];
    const RET: &[u8] = &[0xc3];

    // SAFETY: a byte is read only while those before it leave the instruction unfinished.
    let code = |offset| unsafe { ((pc + offset) as *const u8).read_volatile() };
    let is_at = |bytes: &[u8]| (0..bytes.len()).all(|offset| code(offset) == bytes[offset]);
    if is_at(ENDBR64) || is_at(PUSH_RBP) || is_at(RET) {
        // SAFETY: the word at the stack pointer is readable.
        Caller::Frameless(unsafe { crate::arch::read_word(sp) })
    } else {
        Caller::Record(if is_at(MOV_RBP_RSP) { sp } else { fp })
    }
}
