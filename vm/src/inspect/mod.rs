//! Looks at a running machine, and changes nothing in it.

mod dump;
mod pauses;
mod profile;
mod stats;
mod verify;

pub(crate) use pauses::Pauses;
pub(crate) use profile::Recorder;
pub use profile::{Profile, ProfileFormat};
pub use stats::Stats;
pub(crate) use verify::Verifier;
