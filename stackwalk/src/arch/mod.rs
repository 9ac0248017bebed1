//! What differs between architectures. On both, a frame pointer points at a frame record:
//!
//! ```text
//!            | older frames           |
//!   fp + 8   | return address         |
//!   fp       | caller's frame pointer |
//!            | younger frames         |
//! ```

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(not(target_arch = "aarch64"), path = "x86_64.rs")]
mod imp;

pub(crate) use imp::{
    call_opaquely, callee_saved_registers, prefetch, read_word, stack_pointer, strip_signature,
};
