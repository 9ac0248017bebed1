//! Which stacks exist, and who owns each of them now.

mod anchor;
mod backlog;
mod departure;
mod handle;

#[cfg(all(test, not(loom)))]
pub(crate) mod pretend;
mod segment;
mod signing;
mod slot;
mod table;
mod word;

pub use anchor::{Anchor, Anchors};
pub(crate) use backlog::Backlog;
pub(crate) use departure::{Departure, RETURNING_FRAMES};
pub use handle::Stack;
pub(crate) use segment::{SLOTS_PER_SEGMENT, SlotSet, Slots};
pub(crate) use slot::{Claim, Slot};
pub(crate) use table::StackTable;
pub(crate) use word::StackWord;
