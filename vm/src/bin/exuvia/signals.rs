//! What the command does on a signal from the user.

use std::io;
use std::sync::{Arc, OnceLock};

use exuvia::Vm;
use signal_hook::consts::{SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::say;

/// Each `SIGQUIT` prints a dump. It has a thread of its own, so that a long one does not hold up Ctrl-C.
pub(crate) fn dump_on_signal(vm: &'static Vm) -> io::Result<()> {
    let mut signals = Signals::new([SIGQUIT])?;
    std::thread::Builder::new().name("exuvia-dump".to_owned()).spawn(move || {
        for _ in &mut signals {
            say(&match vm.dump() {
                Ok(dump) => format!("dump of all stacks:\n{dump}\n"),
                Err(error) => format!("error: cannot dump the stacks: {error}"),
            });
        }
    })?;
    Ok(())
}

/// The first Ctrl-C or `SIGTERM` ends the program, and is recorded. A second ends the process, for
/// when even that is stuck behind output that nobody reads.
pub(crate) fn interrupt_on_signal(vm: &'static Vm) -> io::Result<Arc<OnceLock<i32>>> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let first = Arc::new(OnceLock::new());
    let recorded = first.clone();
    std::thread::Builder::new().name("exuvia-signals".to_owned()).spawn(move || {
        for signal in &mut signals {
            match recorded.set(signal) {
                Ok(()) => vm.interrupt(),
                Err(_) => _ = signal_hook::low_level::emulate_default_handler(signal),
            }
        }
    })?;
    Ok(first)
}
