//! Every call to the operating system. Another system is one more folder with the items of `linux`.

#[cfg_attr(loom, allow(dead_code, unused_imports))]
mod linux;
#[cfg(loom)]
mod model;

#[cfg(not(loom))]
pub use linux::*;
#[cfg(loom)]
pub use model::*;

/// A call that the system refused.
pub(crate) struct Refused {
    pub(crate) call: &'static str,
    pub(crate) cause: std::io::Error,
}
