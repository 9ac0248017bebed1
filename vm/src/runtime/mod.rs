//! What running guest code needs, whether it is interpreted or compiled. The interpreter, the
//! built-ins and the crossings from compiled code call each other, so they share this folder.

pub(crate) mod arch;
mod builtins;
mod carriers;
mod code;
mod continuation;
mod deferred;
mod ending;
mod fault;
mod guest;
mod handles;
pub(crate) mod helpers;
mod inspection;
mod interpreter;
mod machine;
mod output;
pub(crate) mod resumption;

pub(crate) use carriers::{Carriers, MAIN, NumberedCarrier};
pub use code::Jit;
pub(crate) use code::{Code, Compiler};
pub(crate) use continuation::{ContinuationSlot, ContinuationState};
pub(crate) use ending::Ending;
pub(crate) use fault::{Fault, Outcome, Wait};
pub(crate) use guest::{Guest, STACK_BYTES};
pub(crate) use handles::{DisplayValue, HandleKind, Table};
pub(crate) use inspection::Inspections;
pub(crate) use machine::{Machine, Tasks};
pub(crate) use output::Output;
