//! What running guest code needs, whether it is interpreted or compiled.

pub(crate) mod builtins;
mod continuation;
mod deferred;
mod fault;
mod guest;
mod handles;
mod output;

pub(crate) use continuation::{ContinuationSlot, Standing};
pub(crate) use fault::{Fault, Outcome, Wait};
pub(crate) use guest::{Guest, STACK_BYTES};
pub(crate) use handles::{Kind, Shown, Table};
pub(crate) use output::Output;
