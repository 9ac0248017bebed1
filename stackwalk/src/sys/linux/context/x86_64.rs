//! The registers in an x86-64 signal frame.

use libc::{REG_RBP, REG_RIP, REG_RSP, mcontext_t};

use super::Caller;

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

/// # Safety
///
/// The instruction at the PC and the word at the stack pointer must be readable.
pub(super) unsafe fn caller(machine: &mcontext_t) -> Caller {
    // SAFETY: the contracts are the same.
    unsafe { crate::sys::x86_64::caller(pc(machine), sp(machine), fp(machine)) }
}

/// The sixteen general registers and the PC, then both halves of each XMM register.
///
/// # Safety
///
/// `machine` must lie in a live signal frame.
pub(super) unsafe fn registers(machine: &mcontext_t) -> impl Iterator<Item = usize> {
    /// The start of what `fxsave` writes.
    #[repr(C)]
    struct FloatState {
        _x87: [u8; 160],
        xmm: [usize; 32],
    }

    let fpregs = std::ptr::from_ref(machine).wrapping_byte_add(size_of_val(&machine.gregs));
    // SAFETY: `fpregs`, which `libc` hides on musl, follows the general registers. The kernel points
    // it into the same frame, or leaves it null.
    let floats = unsafe { fpregs.cast::<Option<&FloatState>>().read() };
    let general = machine.gregs[..=REG_RIP as usize].iter().map(|&word| word as usize);
    general.chain(floats.into_iter().flat_map(|state| state.xmm.iter().copied()))
}
