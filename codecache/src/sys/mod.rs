//! The memory that code lives in.

#[cfg_attr(loom, path = "model.rs")]
#[cfg_attr(not(loom), path = "linux.rs")]
mod imp;

pub(crate) use imp::{CodeMemory, page_size};
