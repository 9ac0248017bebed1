//! Every call to the operating system. Another system is one more folder with the items of `linux`.

#[cfg(feature = "cranelift")]
mod libcalls;
#[cfg(loom)]
mod model;
#[cfg_attr(loom, allow(dead_code, unused_imports))]
#[cfg_attr(not(windows), path = "linux/mod.rs")]
#[cfg_attr(windows, path = "windows/mod.rs")]
mod native;
mod stores;
mod worker;

#[cfg(loom)]
pub(crate) use model::*;
#[cfg(not(loom))]
pub(crate) use native::*;
pub(crate) use worker::Worker;
