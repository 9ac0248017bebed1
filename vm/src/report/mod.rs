//! What a VM tells its user of a failure or of its stacks. It is plain data, and knows no VM.

mod backtrace;
pub mod dump;
mod error;
mod path;

pub(crate) use backtrace::{FrameTable, without_repeats};
pub use backtrace::{GuestBacktrace, GuestFrame};
pub use dump::Dump;
pub(crate) use dump::list;
pub(crate) use error::wrong_count;
pub use error::{Error, RuntimeError};
pub(crate) use path::{Path, Step};
