//! The one facade over every atomic, lock and cell of the protocol, shared by the Exuvia crates.
//!
//! Under `cfg(loom)` these are loom's types, so the models check the code that ships. It is not part
//! of the public API.

#![allow(missing_docs)]

#[cfg_attr(loom, path = "model/mod.rs")]
#[cfg_attr(not(loom), path = "native.rs")]
mod imp;
mod per_process;
pub mod plain;
mod thread_set;
pub(crate) mod throttle;

pub use crate::sys::forks;
pub use imp::*;
pub use per_process::PerProcess;
pub use std::sync::Arc;
pub use std::sync::atomic::Ordering;
pub use thread_set::ThreadSet;

/// A capacity that shrinks under loom, so that a small model crosses its boundaries.
pub const fn scaled(real: usize, in_a_model: usize) -> usize {
    if IS_MODEL { in_a_model } else { real }
}
