//! The [`Vm`] that a host holds: it puts the other parts together, and runs and reloads them.

mod options;
mod reload;
mod setup;
mod threads;
mod vm;

pub use options::{Jit, Options, Reclaim};
pub use reload::Reload;
pub(crate) use reload::Reloads;
pub use vm::Vm;
