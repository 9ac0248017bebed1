//! The ledger: every body, its life, and what holds it.

mod cell;
mod condemn;
mod ledger;
mod no_body;
mod recency;
mod record;

pub(crate) use cell::EntryState;
pub(crate) use ledger::{Lead, Ledger};
pub(crate) use record::{Attachment, CycleNumber, SiteData, Use};
