//! Cycles: finding the retired bodies that nothing reaches, and freeing them.

mod background;
mod cycle;
mod marker;
mod retained;
mod summaries;

pub use background::Background;
pub(crate) use background::Demand;
pub(crate) use cycle::CycleState;
pub use cycle::{Cycle, Slice};
pub use retained::{Holder, Retained};
