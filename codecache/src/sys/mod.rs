//! Every call to the operating system. Another system is one more folder with the items of `linux`: code
//! memory, whose steps `code_memory` lists; `Reservation`; `UnwindTables`; `convention`;
//! and a few functions for forks, threads and tools.
//!
//! Such a port needs a sibling of `sys/linux` and `sys/windows` in each library. Choose it in each `sys/mod.rs`, which
//! otherwise takes Linux's. Then see to the VM's two `sys` folders, the target dependencies in each `Cargo.toml`,
//! `stackwalk/build.rs`, which refuses other targets, and `codecache/capi/build.rs`, which names the shared library.
//! `tools` writes only ELF, and `unwinder` describes pads only as `.eh_frame` or as Windows function tables.

#[cfg_attr(loom, allow(dead_code))]
mod code_memory;
#[cfg(feature = "cranelift")]
mod libcalls;
#[cfg(loom)]
mod model;
#[cfg_attr(loom, allow(dead_code, unused_imports))]
#[cfg_attr(not(windows), path = "linux/mod.rs")]
#[cfg_attr(windows, path = "windows/mod.rs")]
mod native;
mod placement;
mod worker;
mod zeroed;

#[cfg(loom)]
pub(crate) use model::*;
#[cfg(not(loom))]
pub(crate) use native::*;
pub(crate) use placement::place;
pub(crate) use worker::Worker;
pub(crate) use zeroed::{Zeroed, discard};

/// What a core may still have of bytes that have been written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fetched {
    /// Nothing that only serialising it would remove.
    Nothing,
    OldBytes,
}

/// What a frame that is written in assembly does as an unwinder passes it.
pub(crate) trait Cleanup {
    /// # Safety
    /// That frame is the implementer's, and is being unwound.
    unsafe fn run(frame_pointer: *mut std::ffi::c_void);
}

/// The mapping lasts as long as the result, and cannot be read through it.
#[cfg(feature = "jitdump")]
pub(crate) fn map_executable(file: &std::fs::File, len: usize) -> std::io::Result<Mapping> {
    // SAFETY: the mapping is never read, so a change to the file cannot be observed.
    unsafe { memmap2::MmapOptions::new().len(len).map_exec(file) }.map(Mapping::from)
}

#[cfg(feature = "jitdump")]
pub(crate) type Mapping = memmap2::MmapRaw;

/// The methods of corosensei's `Stack` that only some systems have, passed on to a field.
#[cfg(feature = "corosensei")]
macro_rules! forward_system_stack_methods {
    ($field:ident) => {
        #[cfg(windows)]
        fn teb_fields(&self) -> corosensei::stack::StackTebFields {
            self.$field.teb_fields()
        }

        #[cfg(windows)]
        fn update_teb_fields(&mut self, limit: usize, guarantee: usize) {
            self.$field.update_teb_fields(limit, guarantee);
        }
    };
}
#[cfg(feature = "corosensei")]
pub(crate) use forward_system_stack_methods;
