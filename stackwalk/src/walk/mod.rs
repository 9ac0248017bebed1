//! The walker's side: every stack, exactly once.

mod backtrace;
mod calls;
mod capture;
mod dirty;
mod helpers;
mod part;
mod pass;
mod stages;
mod visit;
mod world;

pub use calls::await_calls;
pub use capture::Interrupts;
pub use dirty::DirtyStacks;
pub(crate) use part::{Part, Visit};
pub(crate) use pass::{Pass, Scope};
pub use stages::{Progress, Walk};
pub use visit::{Visitor, WalkOptions, find_unanchored};
pub use world::World;
