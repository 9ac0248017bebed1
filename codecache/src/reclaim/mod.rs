//! Cycles: finding the retired bodies that nothing reaches, and freeing them.

mod background;
mod collecting;
mod core;
mod cycle;
mod fork;
mod marker;
mod pressure;
mod retained;
mod stored;
mod summaries;

pub use background::Background;
pub(crate) use core::Core;
pub use cycle::{Cycle, Slice};
pub(crate) use fork::hand_on_at_forks;
pub use pressure::Admission;
pub(crate) use retained::find_retained;
pub use retained::{Holder, Retained};
