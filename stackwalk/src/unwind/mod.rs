//! What is on one stack.

mod copy;
mod cursor;
mod pointers;
mod references;
mod search;
mod unanchored;

pub(crate) use copy::StackCopy;
pub(crate) use cursor::{Cursor, Found, JitFrame, StackView};
pub use pointers::Pointers;
pub(crate) use references::RootSearch;
pub use references::{MapSlot, Root, StackMaps};
pub(crate) use search::{Findings, Search};
pub use search::{Frame, Walker};
