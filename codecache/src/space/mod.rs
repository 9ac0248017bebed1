//! Which bytes of the code memory are in use, and by which body.
//!
//! A best-fit allocator hands the memory out in 32-byte granules, and coalesces what comes back. Each body is followed by
//! at least one trap byte, so a return address one past its end belongs to no other body.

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
