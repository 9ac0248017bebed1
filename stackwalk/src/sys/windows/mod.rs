//! Windows. `linux` says what each item is for.

mod checkers;
mod context;
mod fence;
mod host;
mod inspect;
mod process;
mod stack;
mod suspend;
mod thread;

pub(crate) use checkers::*;
pub use context::Context;
pub(crate) use context::SignalStack;
pub(crate) use fence::{can_fence_others, fence_others};
pub(crate) use host::ExitHook;
pub use host::{keeping_errno, sleep, undisturbed, using_thread_locals};
pub(crate) use inspect::{OwnStack, Process};
pub(crate) use process::InChild;
pub use process::forks;
pub use process::settle_in;
#[allow(unused_imports)]
pub(crate) use stack::{
    PROBE_STEP, first_stack, grown_stack, is_readable, running_stack, thread_stack, try_read,
};
pub use suspend::stack_room;
pub(crate) use suspend::{CpuTimer, Signal, Suspension, ThreadHandle, serve_interrupts_with};
pub use thread::have_other_threads_been_killed;
pub(crate) use thread::{ThreadKey, futex_wait, futex_wake, thread_id, thread_name};

use super::Refused;

/// It does not allocate.
fn check(call: &'static str, has_succeeded: bool) -> Result<(), Refused> {
    if has_succeeded {
        Ok(())
    } else {
        Err(Refused { call, cause: std::io::Error::last_os_error() })
    }
}
