//! The system as a loom model sees it. Signals stay real, and never reach a model's threads.

mod process;

pub use super::native::*;
pub(crate) use process::Process;
pub use process::{PlayedProcess, PlayedThread};

use super::Refused;
use crate::addr::StackBounds;

thread_local! {
    /// Whether the threads of the running model are on fibers that were never registered.
    pub static ON_FOREIGN_FIBERS: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Loom's threads run on stacks of its own, so models walk precisely.
pub(crate) fn thread_stack() -> Result<StackBounds, Refused> {
    Ok(if ON_FOREIGN_FIBERS.get() { StackBounds::EMPTY } else { StackBounds::ALL })
}

static EXIT_HOOK: std::sync::OnceLock<fn()> = std::sync::OnceLock::new();

pub(crate) fn at_thread_exit(hook: fn()) {
    EXIT_HOOK.get_or_init(|| hook);
}

/// Does for a model's thread what the system does as one ends.
pub fn end_thread() {
    EXIT_HOOK.get().inspect(|hook| hook());
}
