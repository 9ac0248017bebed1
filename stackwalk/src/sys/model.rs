//! The system as a loom model sees it. Signals stay real, and never reach a model's threads.

pub use super::linux::*;

use super::Refused;
use crate::addr::{StackAddr, StackBounds};

/// Loom's threads run on stacks of its own, so models walk precisely.
pub(crate) fn thread_stack() -> Result<StackBounds, Refused> {
    Ok(StackBounds { low: StackAddr(0), high: StackAddr(usize::MAX) })
}
