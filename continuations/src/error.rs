//! Why a stack, a task or a scheduler could not be made.

use std::io;
use std::ops::RangeInclusive;

/// The result of an operation that needs a resource.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A limit that was reached, or a system call that failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Every stack that [`StackConfig::max_stacks`](crate::StackConfig::max_stacks) allows is in use.
    #[error("no memory for a stack: the limit of {limit} stacks is reached")]
    #[non_exhaustive]
    TooManyStacks {
        /// The configured limit.
        limit: usize,
    },
    /// The kernel refused to map or guard another stack.
    #[error("no memory for a stack: {call} failed: {cause}; stacks are limited by {limits}")]
    #[non_exhaustive]
    StackRefused {
        /// The system call.
        call: &'static str,
        /// What it reported.
        cause: io::Error,
        /// Names the limits on the process's mappings.
        limits: &'static str,
    },
    /// The scheduler has as many live tasks as it may.
    #[error("the limit of {limit} live tasks is reached")]
    #[non_exhaustive]
    TooManyTasks {
        /// The configured limit.
        limit: usize,
    },
    /// Task records and the copies of compact stacks have used up their allowance.
    #[error("the limit of {limit} bytes for tasks and their parked stacks is reached")]
    #[non_exhaustive]
    MemoryLimit {
        /// The configured limit, in bytes.
        limit: usize,
    },
    /// The system has no memory for a task's record or for the copy of its stack.
    #[error("no memory for a task: {call} failed: {cause}; tasks are limited by {limits}")]
    #[non_exhaustive]
    OutOfMemory {
        /// The call that failed.
        call: &'static str,
        /// What it reported.
        cause: io::Error,
        /// Names the limits on the process's mappings.
        limits: &'static str,
    },
    /// A setting lies outside its range.
    #[error("{setting} must be from {} to {}, not {value}", .allowed.start(), .allowed.end())]
    #[non_exhaustive]
    OutOfRange {
        /// The setting's name.
        setting: &'static str,
        /// What was asked for.
        value: usize,
        /// What may be asked for.
        allowed: RangeInclusive<usize>,
    },
    /// Some other system call failed.
    #[error("{call} failed: {cause}")]
    #[non_exhaustive]
    Os {
        /// The system call.
        call: &'static str,
        /// What it reported.
        cause: io::Error,
    },
    /// The hook that runs as each carrier starts panicked.
    #[error("the start hook of carrier {index} panicked")]
    #[non_exhaustive]
    StartHookPanicked {
        /// The carrier's number.
        index: usize,
    },
    /// The processor checks each return against a second stack, which a switch would leave out of step.
    #[error("a hardware shadow stack is on, and a switch between stacks would fault")]
    ShadowStack,
    /// The scheduler has been stopped and takes no more tasks.
    #[error("the scheduler has stopped")]
    Stopped,
    /// The registry refused a stack or a carrier.
    #[error(transparent)]
    Registry(#[from] stackwalk::Error),
}

pub(crate) fn check_range(
    setting: &'static str,
    value: usize,
    allowed: RangeInclusive<usize>,
) -> Result<()> {
    if allowed.contains(&value) {
        Ok(())
    } else {
        Err(Error::OutOfRange { setting, value, allowed })
    }
}
