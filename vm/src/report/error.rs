//! Why a VM could not start, or a program did not finish.

use std::io;
use std::sync::Arc;

use super::{Dump, GuestBacktrace};

/// Why a VM could not start, or a program did not finish.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// One of the [`Options`](crate::Options) is outside its limits.
    #[error("{setting} is {value}, outside the limits of {least} to {most}")]
    #[non_exhaustive]
    OutOfRange {
        /// Which option.
        setting: &'static str,
        /// What it was set to.
        value: usize,
        /// The least it may be.
        least: usize,
        /// The most it may be.
        most: usize,
    },

    /// `main` takes another number of arguments.
    #[error("{}", wrong_count("main", *arity, *given))]
    #[non_exhaustive]
    Arguments {
        /// How many it takes.
        arity: usize,
        /// How many it was given.
        given: usize,
    },

    /// A VM runs its program once.
    #[error("this VM has already run its program")]
    AlreadyRun,

    /// `main` or a task made a runtime error.
    #[error(transparent)]
    Runtime(#[from] RuntimeError),

    /// Nothing could run any more. The dump says what each task waits for.
    #[error("deadlock: every task is waiting\n{0}")]
    Deadlock(Dump),

    /// A [reload](crate::Vm::reload) would change how many parameters a function has. Running
    /// frames would go on calling it with the old number.
    #[error("the arity of `{function}` cannot change from {old} to {new} while the program runs")]
    #[non_exhaustive]
    Arity {
        /// The function.
        function: Arc<str>,
        /// How many parameters it has.
        old: usize,
        /// How many the new source gives it.
        new: usize,
    },

    /// The process came near to a limit on its memory. The text names the limit.
    #[error("out of memory: {0}")]
    OutOfMemory(String),

    /// The program's output could not be written.
    #[error("cannot write the output: {0}")]
    Output(io::Error),

    /// [`Vm::interrupt`](crate::Vm::interrupt) was called.
    #[error("interrupted")]
    Interrupted,

    /// The system refused something that the VM needs.
    #[error(transparent)]
    System(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    pub(crate) fn check_arguments(arity: usize, args: &[i64]) -> Result<(), Self> {
        if args.len() == arity { Ok(()) } else { Err(Self::Arguments { arity, given: args.len() }) }
    }

    pub(crate) fn system(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::System(cause.into())
    }
}

/// What a guest program did wrong, and where.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}\n{backtrace}")]
#[non_exhaustive]
pub struct RuntimeError {
    /// What went wrong.
    pub message: String,
    /// The guest frames of the task that failed.
    pub backtrace: GuestBacktrace,
}

/// The complaint about a call's arguments, the same whether it is found before the run or in it.
pub(crate) fn wrong_count(function: &str, arity: usize, given: usize) -> String {
    let plural = if arity == 1 { "" } else { "s" };
    format!("`{function}` takes {arity} argument{plural}, but was given {given}")
}
