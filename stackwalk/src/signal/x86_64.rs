//! The registers in an x86-64 signal frame.

use libc::{REG_RBP, REG_RIP, REG_RSP, mcontext_t};

/// A leaf function may keep data this far below the stack pointer.
pub(super) const RED_ZONE: usize = 128;

pub(super) fn pc(machine: &mcontext_t) -> usize {
    machine.gregs[REG_RIP as usize] as usize
}

pub(super) fn sp(machine: &mcontext_t) -> usize {
    machine.gregs[REG_RSP as usize] as usize
}

pub(super) fn fp(machine: &mcontext_t) -> usize {
    machine.gregs[REG_RBP as usize] as usize
}

pub(super) fn link_register(_: &mcontext_t) -> Option<usize> {
    None
}

/// The sixteen general registers and the PC, then both halves of each XMM register.
///
/// # Safety
///
/// `machine` must lie in a live signal frame.
pub(super) unsafe fn registers(machine: &mcontext_t) -> impl Iterator<Item = usize> {
    // SAFETY: the kernel points `fpregs` into the same frame, or leaves it null.
    let vectors = unsafe { machine.fpregs.as_ref() }.into_iter().flat_map(|state| &state._xmm);
    let halves = vectors.flat_map(|xmm| xmm.element.as_chunks::<2>().0);
    let general = machine.gregs[..=REG_RIP as usize].iter().map(|&word| word as usize);
    general.chain(halves.map(|&[low, high]| (high as usize) << 32 | low as usize))
}
