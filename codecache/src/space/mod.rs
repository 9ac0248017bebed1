//! Which bytes of the code memory are in use, and by which body.

mod index;
mod layout;
mod occupancy;
mod pages;

pub(crate) use crate::extent::{Allocator, Extent, GRANULE};
pub(crate) use index::Index;
pub(crate) use layout::Layout;
pub(crate) use occupancy::Space;
