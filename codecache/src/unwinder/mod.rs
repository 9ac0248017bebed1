//! Tells the unwinder that panics use how to pass through each body.

#[cfg_attr(not(windows), path = "dwarf/mod.rs")]
#[cfg_attr(windows, path = "function_tables.rs")]
mod native;

pub(crate) use native::{PadRules, Unwinder, hold_across_forks};
