//! What the command does on a signal from the user.
//!
//! Signals that the launcher has blocked or ignored work as usual.

use std::io;
use std::sync::{Arc, OnceLock};

use exuvia::Vm;

use crate::say;
use crate::sys::{self, SIGINT, SIGQUIT, SIGTERM};

/// Each `SIGQUIT` prints a dump. It has a thread of its own, so that a long one does not hold up Ctrl-C.
pub(crate) fn dump_on_signal(vm: &'static Vm) -> io::Result<()> {
    sys::listen("exuvia-dump", &[SIGQUIT], |_| match vm.dump() {
        Ok(dump) => say(&format!("dump of all stacks:\n{dump}\n")),
        Err(error) => say(&format!("error: cannot dump the stacks: {error}")),
    })
}

/// The first Ctrl-C or `SIGTERM` ends the program, and is recorded. A second ends the process, for
/// when even that is stuck behind output that nobody reads.
pub(crate) fn interrupt_on_signal(vm: &'static Vm) -> io::Result<Arc<OnceLock<i32>>> {
    let first = Arc::new(OnceLock::new());
    let recorded = first.clone();
    sys::listen("exuvia-signals", &[SIGINT, SIGTERM], move |signal| match recorded.set(signal) {
        Ok(()) => vm.interrupt(),
        Err(_) => _ = sys::emulate_default_handler(signal),
    })?;
    Ok(first)
}
