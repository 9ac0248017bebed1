//! The walker's side: every stack, exactly once.

mod backtrace;
mod capture;
mod pass;
mod stages;
mod visit;
mod world;

pub use capture::Interrupts;
pub use stages::{DirtyStacks, Progress, Walk};
pub use visit::{Visitor, WalkOptions};
pub use world::World;
