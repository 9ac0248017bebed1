//! The ledger: every body, its life, and what holds it.

mod condemn;
mod ledger;
pub(crate) mod no_body;
mod recency;
mod record;

pub(crate) use ledger::Ledger;
pub(crate) use recency::Warmth;
pub(crate) use record::{Attachment, BodyRecord, BodySlot, CacheId, CycleNumber, Life};
pub use record::{BodyId, Location};
