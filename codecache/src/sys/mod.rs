//! Every call to the operating system. Another system is one more folder with the items of `linux`.

#[cfg_attr(loom, allow(dead_code, unused_imports))]
mod linux;
#[cfg(loom)]
mod model;

#[cfg(not(loom))]
pub(crate) use linux::*;
#[cfg(loom)]
pub(crate) use model::*;
