//! Looks at a running machine, for dumps, profiles, counters and `--verify`.

mod dump;
mod pauses;
mod profile;
mod stats;
mod verify;
mod walked;

pub(crate) use dump::take_dump;
pub(crate) use pauses::Pauses;
pub(crate) use profile::Recorder;
pub use profile::{Profile, ProfileFormat};
pub use stats::Stats;
pub(crate) use verify::Verifier;
