//! Runtime errors on their way to [`Guest::raise`](super::Guest::raise).

use continuations::{TaskState, WaitError};

use super::{HandleKind, Machine};
use crate::report::{Error, GuestBacktrace, GuestFrame, RuntimeError};

/// The value of a built-in.
pub(crate) type Outcome = Result<i64, Fault>;

/// Two words, because room for one is part of every parked stack.
#[derive(Debug)]
pub(crate) enum Fault {
    DivisionByZero,
    StackOverflow,
    NotA(HandleKind, i64),
    #[expect(clippy::box_collection, reason = "a thin pointer keeps the fault small")]
    Other(Box<String>),
    /// `main` found that nothing could wake it from this operation on this channel.
    Deadlock(Wait, i64),
    /// The program has ended for a reason that is already recorded.
    Ended,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Wait {
    Send,
    Receive,
}

impl Fault {
    #[cold]
    pub(crate) fn other(message: impl Into<String>) -> Self {
        Self::Other(Box::new(message.into()))
    }

    #[cold]
    pub(crate) fn of_channel(error: WaitError, wait: Wait, channel: i64) -> Self {
        match error {
            WaitError::Closed => Self::NotA(HandleKind::Channel, channel),
            WaitError::Deadlock => Self::Deadlock(wait, channel),
            _ => Self::Ended,
        }
    }

    /// The error that the program ends with, given the frames where this happened.
    pub(crate) fn into_error(self, machine: &Machine, frames: Vec<GuestFrame>) -> Error {
        let file = machine.code.file.clone();
        let message = match self {
            Self::DivisionByZero => "division by zero".to_owned(),
            Self::NotA(kind, value) => {
                format!("{} is not a live {kind}", super::DisplayValue(value))
            }
            Self::Other(message) => *message,
            Self::StackOverflow => {
                let limit = super::STACK_BYTES >> 20;
                let message = format!("stack overflow: the limit is {limit} MiB");
                let backtrace = GuestBacktrace::of_overflow(file, &frames);
                return RuntimeError { message, backtrace }.into();
            }
            Self::Deadlock(wait, channel) => {
                let tag = channel.cast_unsigned();
                let main = match wait {
                    Wait::Send => TaskState::Sending { tag },
                    Wait::Receive => TaskState::Receiving { tag },
                };
                let unlisted =
                    |error| Error::system(format!("deadlock, and no dump of it: {error}"));
                return (machine.dump_deadlock)(machine, main)
                    .map_or_else(unlisted, Error::Deadlock);
            }
            Self::Ended => return Error::Interrupted,
        };
        RuntimeError { message, backtrace: GuestBacktrace::new(file, frames) }.into()
    }
}
