//! What can go wrong.

use crate::addr::StackAddr;
use crate::id::{CarrierId, MAX_STACKS};
use crate::sys;
use std::fmt;
use std::io::{self, Write};
use std::time::Duration;

/// Why a thread or stack could not be registered, or a walk not finished.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// `attach` was called from a pause observer, or in the middle of a switch.
    #[error("this thread is already attached, and in the middle of a safepoint or a switch")]
    AlreadyAttached,

    /// A running carrier has switched stacks without a mount, so nobody knows where the frames that it left
    /// end. It should have made the switch inside [`blocking`](crate::blocking).
    #[error("this carrier switched stacks without `mount` or `blocking`, and cannot attach there")]
    NotOnNativeStack,

    /// The registry holds [`MAX_STACKS`] stacks.
    #[error("too many stacks: the limit is {MAX_STACKS}")]
    TooManyStacks,

    /// A carrier reached no safepoint by the walk's deadline. Nothing was visited.
    #[error("{carrier} (thread `{thread}`, id {thread_id}) did not reach a safepoint within {deadline:?}{}",
        .blocked_signal.map_or(String::new(), |it| format!(", and has blocked signal {it}, which would interrupt it")))]
    #[non_exhaustive]
    Unreachable {
        /// The carrier.
        carrier: CarrierId,
        /// The name that the system has for its thread.
        thread: String,
        /// The system's id of that thread.
        thread_id: i32,
        /// How long the walk waited.
        deadline: Duration,
        /// The signal of [`Interrupts`](crate::Interrupts), if its thread has that blocked.
        blocked_signal: Option<i32>,
    },

    /// A thread that never attached could not be read by the walk's deadline. Nothing was visited.
    #[error("thread `{thread}` (id {thread_id}) could not be examined within {deadline:?}: {why}")]
    #[non_exhaustive]
    ThreadNotExamined {
        /// The name that the system has for it.
        thread: String,
        /// The system's id of it.
        thread_id: i32,
        /// How long the walk tried.
        deadline: Duration,
        /// What stood in the way.
        why: &'static str,
    },

    /// A thread was seen running the code on a fiber whose stack had not been added. Others may be parked where no
    /// walk can find them, so every later walk fails in the same way.
    #[error(
        "nothing can be freed any more: thread `{thread}` (id {thread_id}) ran compiled code at stack address {sp}, \
         on a fiber whose stack was never added"
    )]
    #[non_exhaustive]
    UnknownStack {
        /// The name that the system had for the thread.
        thread: String,
        /// The system's id of it.
        thread_id: i32,
        /// Its stack pointer.
        sp: StackAddr,
    },

    /// A fiber's stack was added twice, or shares memory with another.
    #[error("the fiber stack at {stack} overlaps the one that was added at {other}")]
    #[non_exhaustive]
    StackOverlaps {
        /// Its lowest address.
        stack: StackAddr,
        /// That of the other.
        other: StackAddr,
    },

    /// A fiber's stack was removed twice, or by another address than it was added with.
    #[error("no fiber stack has been added at {stack}")]
    #[non_exhaustive]
    StackNotAdded {
        /// The address that was given.
        stack: StackAddr,
    },

    /// The caller is inside a walk, a stop of the world or a cycle, and would wait for itself.
    #[error("a walk or a cycle cannot start inside another")]
    NestedWalk,

    /// A system call failed.
    #[error("{call} failed: {cause}")]
    #[non_exhaustive]
    Os {
        /// The name of the call.
        call: &'static str,
        /// What it reported.
        cause: io::Error,
    },

    /// The caller has stopped the world, and would wait for itself to let it go on.
    #[error("a thread cannot run as a carrier while it keeps the world stopped")]
    WorldStopped,

    /// A running carrier began a [scan](crate::roots::Collector::scan) that would stop it too.
    #[error(
        "a running carrier cannot hold the world stopped: begin and end the scan inside `blocking`"
    )]
    NotBlocked,

    /// A [scan](crate::roots::Scan) was neither finished nor dropped, and nobody went on with it.
    #[error("another walk was left unfinished for {waited:?}: finish it or drop it")]
    #[non_exhaustive]
    WalkLeftOpen {
        /// How long this one waited: its deadline, or a second if that is more.
        waited: Duration,
    },

    /// A call was made in the wrong state, and has changed nothing.
    #[error("{0}")]
    Misuse(&'static str),
}

impl From<sys::Refused> for Error {
    fn from(sys::Refused { call, cause }: sys::Refused) -> Self {
        Self::Os { call, cause }
    }
}

/// Going on could free live code, and unwinding would run on the same broken state.
#[cold]
pub(crate) fn corrupt(what: fmt::Arguments<'_>) -> ! {
    let _ = writeln!(std::io::stderr(), "stackwalk: {what}");
    std::process::abort()
}
