//! What is on one stack.

mod search;

pub use search::{Frame, Walker};
pub(crate) use search::{Search, corrupt};
