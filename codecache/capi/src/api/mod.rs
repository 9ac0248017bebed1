//! The sections of the header. `tests/header.rs` has their order.

mod allocator;
mod anchors;
mod bodies;
mod caches;
mod calls;
mod cycles;
mod entries;
mod inspection;
mod invalidation;
mod memory;
mod observers;
mod patching;
mod regions;
mod roots;
mod stacks;
mod threads;

pub(crate) use entries::exuvia_entry;

/// What every section uses.
mod prelude {
    pub(super) use super::bodies::*;
    pub(super) use crate::failure::{Result, bad_argument, fail, guard, hot_guard};
    pub(super) use crate::handle::{Handle, Kind, Object};
    pub(super) use crate::pointers::*;
    pub(super) use crate::status::exuvia_status;
    pub(super) use stackwalk::CodeAddr;
    pub(super) use stackwalk::internal::tsan::{self, in_host};
    pub(super) use std::ffi::{c_char, c_void};
}
