//! The walker's side: every stack, exactly once.

#[cfg(not(loom))]
mod backtrace;
#[cfg(not(loom))]
mod capture;
mod pass;
mod stages;
mod visit;
mod world;

#[cfg(not(loom))]
pub use capture::Interrupts;
pub use stages::{DirtyStacks, Progress, Walk};
pub(crate) use visit::Report;
pub use visit::{StackInfo, StackState, Visitor, WalkOptions};
pub use world::World;
