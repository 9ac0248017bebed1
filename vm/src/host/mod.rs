//! The [`Vm`] that a host holds: it puts the other parts together, and runs and reloads them.

mod memory;
mod options;
mod reload;
mod setup;
mod threads;
mod vm;

pub use options::{Options, Reclaim};
pub use reload::Reload;
pub use vm::Vm;
