//! The machine code of the exit and the landing.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(not(target_arch = "aarch64"), path = "x86_64.rs")]
mod native;

#[cfg(feature = "cranelift")]
pub(crate) use native::safepoint_exit;
pub(super) use native::{FRAME_REGISTERS, REGISTERS, exit_to, landing, leave_frame};

/// As the landing saves them.
#[repr(C)]
pub(super) struct Registers {
    pub(super) integers: [u64; REGISTERS],
    pub(super) vectors: [u128; REGISTERS],
}
