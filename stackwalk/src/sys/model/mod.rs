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

pub(crate) fn first_stack() -> Option<StackBounds> {
    thread_stack().ok()
}

static EXIT_HOOKS: std::sync::Mutex<Vec<&'static ExitHook>> = std::sync::Mutex::new(Vec::new());

pub(crate) struct ExitHook(fn());

impl ExitHook {
    pub(crate) const fn new(hook: fn()) -> Self {
        Self(hook)
    }

    pub(crate) fn arm(&'static self) {
        let mut hooks = EXIT_HOOKS.lock().unwrap();
        hooks.retain(|&it| !std::ptr::eq(it, self));
        hooks.push(self);
    }
}

pub(crate) fn can_fence_others() -> bool {
    false
}

pub(crate) fn fence_others() -> Result<(), Refused> {
    loom::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
    Ok(())
}

/// Does for a model's thread what the system does as one ends.
pub fn end_thread() {
    let hooks = EXIT_HOOKS.lock().unwrap().clone();
    hooks.iter().for_each(|hook| hook.0());
}
