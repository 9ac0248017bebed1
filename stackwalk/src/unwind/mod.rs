//! What is on one stack.

mod cursor;
mod search;

pub(crate) use cursor::{Cursor, Found, JitFrame, StackView};
pub(crate) use search::Search;
pub use search::{Frame, Walker};
