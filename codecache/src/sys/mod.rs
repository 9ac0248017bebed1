//! The memory that code lives in.

#[cfg_attr(loom, path = "modelled.rs")]
#[cfg_attr(not(loom), path = "mapped.rs")]
mod imp;

pub(crate) use imp::{CodeMemory, page_size};
