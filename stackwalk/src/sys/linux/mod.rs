//! Linux.

mod arch;
mod context;
mod deferral;
mod fake_stack;
mod fence;
mod host;
mod inspect;
mod memcheck;
mod own_stack;
mod process;
mod procfs;
mod signal;
mod stack;
mod suspend;
mod thread;

pub use context::Context;
pub(crate) use context::SignalStack;
pub(crate) use fake_stack::{fake_frame, has_fake_stacks};
pub(crate) use fence::{can_fence_others, fence_others};
pub(crate) use host::ExitHook;
pub use host::{keeping_errno, sleep, undisturbed, using_thread_locals};
pub(crate) use inspect::Process;
pub(crate) use memcheck::{is_under_valgrind, mark_defined, unreported};
pub(crate) use own_stack::OwnStack;
pub(crate) use process::InChild;
pub use process::forks;
pub use process::settle_in;
pub(crate) use procfs::thread_name;
pub use signal::stack_room;
pub(crate) use signal::{CpuTimer, Signal, serve_interrupts_with};
#[allow(unused_imports)]
pub(crate) use stack::{PROBE_STEP, first_stack, grown_stack, is_readable, thread_stack, try_read};
pub(crate) use suspend::Suspension;
pub use thread::have_other_threads_been_killed;
pub(crate) use thread::{ThreadHandle, ThreadKey, futex_wait, futex_wake, thread_id};

use super::Refused;
use std::io;
use std::time::Duration;

/// For a call that gives -1 and sets `errno`.
fn check(call: &'static str, status: impl Into<i64>) -> Result<(), Refused> {
    match status.into() {
        -1 => Err(Refused { call, cause: io::Error::last_os_error() }),
        _ => Ok(()),
    }
}

fn timespec(duration: Duration) -> libc::timespec {
    let tv_sec = duration.as_secs().try_into().unwrap_or(i64::MAX);
    libc::timespec { tv_sec, tv_nsec: duration.subsec_nanos().into() }
}
