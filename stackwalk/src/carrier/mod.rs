//! The threads that run JIT code, and their side of a walk.

mod attach;
mod blocking;
mod courtesy;
mod diversion;
pub mod ffi;
mod fork;
mod handshake;
mod list;
mod membership;
mod mount;
mod offer;
mod pause;
mod proof;
mod record;
mod registry;
mod report;
mod switch;
mod word;

pub use blocking::blocking;
pub use diversion::Diversion;
pub use fork::Frozen;
pub use mount::Mounted;
pub use pause::{Pause, PauseKind};
pub use proof::{Carrier, CarrierHandle, POLL_MASK};
pub(crate) use record::{Activity, CarrierRecord, current_record};
pub use registry::Registry;
pub(crate) use report::Report;
pub use report::{StackInfo, StackState};
pub use switch::Outgoing;
pub(crate) use word::{ALL_STACKS, BLOCKED, MAKE_WAY, REQUESTED, STOP, TIMED};
