//! What a thread does as a carrier: attaching, blocking and switching stacks.

mod attach;
mod blocking;
mod carrier;
mod diversion;
pub mod ffi;
mod membership;
mod mount;
mod switch;

pub use blocking::blocking;
pub use carrier::{Carrier, CarrierHandle, POLL_MASK};
pub use diversion::Diversion;
pub use mount::Mounted;
pub use switch::Outgoing;
