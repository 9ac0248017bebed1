//! Cycles: finding the retired bodies that nothing reaches, and freeing them.

mod background;
mod core;
mod cycle;
mod marker;
mod summaries;

pub use background::Background;
pub(crate) use background::DemandState;
pub(crate) use core::{Core, MakeRoom, Request};
pub use cycle::{Cycle, Slice};
