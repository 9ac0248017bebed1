//! Patching: changing published code while other cores run it (rule 21).

mod batch;
mod declare;
mod table;

pub use batch::Patches;
pub use declare::{CallSite, DataWord, Target};
pub(crate) use table::Patching;
