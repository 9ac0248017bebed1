//! Which bytes of the code memory are in use, and by which body.

mod growing;
mod index;
mod layout;
mod occupancy;
mod outside;
mod pages;

pub(crate) use crate::extent::{Allocator, Extent, GRANULE};
pub(crate) use growing::{GROUP, Growing, Row};
pub(crate) use index::Index;
pub(crate) use layout::Layout;
pub(crate) use occupancy::Space;
pub(crate) use outside::Writer;
