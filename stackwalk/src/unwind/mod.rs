//! What is on one stack.

mod cursor;
mod references;
mod search;

pub(crate) use cursor::{Cursor, Found, JitFrame, StackView};
pub(crate) use references::RootSearch;
pub use references::{MapSlot, Root, StackMaps};
pub(crate) use search::{Findings, Search};
pub use search::{Frame, Walker};
