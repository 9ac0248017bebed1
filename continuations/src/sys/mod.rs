//! Every call to the operating system. A port adds one module that defines the names used below.

#[cfg_attr(all(not(loom), not(windows)), path = "linux/mod.rs")]
#[cfg_attr(all(not(loom), windows), path = "windows.rs")]
#[cfg_attr(loom, path = "model.rs")]
mod imp;

#[cfg(all(not(loom), windows))]
pub(crate) use self::imp::teb_fields;
#[cfg(all(not(loom), not(windows)))]
pub use self::imp::trim_core_dump;
pub(crate) use self::imp::{
    Chunk, GuardedStack, IS_MODEL, mapping_limit, name_mapping_limits, physical_memory,
    release_pages,
};

/// A multiple of every supported page size: the size of a guard, and the unit of a stack's.
pub(crate) const GRANULE: usize = 64 << 10;
