//! What differs between architectures.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(not(target_arch = "aarch64"), path = "x86_64.rs")]
mod imp;

pub(crate) use imp::{TRAP, flush_instruction_cache, returning};
