//! Invalidation: sending a body's frames to its landing, so that its code can go (rule 20).
//!
//! Each declared call gets a *pad*, and its return address is [diverted](stackwalk::Registry::divert) there. A pad
//! only calls the landing. The pads of a body are a body themselves, with its tag, lines and unwind rules, so
//! walks, backtraces, profiles and panics need know nothing of them.

mod landing;
mod pads;

pub use landing::{Landed, Landing};
pub(crate) use pads::{invalidate, landed};
