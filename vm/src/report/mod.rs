//! What a VM tells its user of a failure or of its stacks. It is plain data, and knows no VM.

mod backtrace;
pub mod dump;
mod error;

pub use backtrace::GuestBacktrace;
pub(crate) use backtrace::thinned;
pub use dump::Dump;
pub(crate) use dump::list;
pub use error::{Error, RuntimeError};
