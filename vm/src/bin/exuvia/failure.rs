//! What the command says, and its exit status, when it does not succeed.

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use exuvia::{Error, SourceError};

use crate::sys::{self, SIGPIPE};

pub(crate) struct Failure {
    status: u8,
    /// Whole lines, or nothing.
    text: String,
}

impl Failure {
    /// The program failed.
    pub(crate) fn run(message: impl std::fmt::Display) -> Self {
        Self { status: 1, text: format!("error: {message}\n") }
    }

    /// The program could not be started as asked.
    pub(crate) fn usage(message: impl std::fmt::Display) -> Self {
        Self { status: 2, ..Self::run(message) }
    }

    /// Silent, with the status that a shell reports for a process killed by `signal`.
    pub(crate) fn signal(signal: i32) -> Self {
        Self { status: 128 + signal as u8, text: String::new() }
    }

    /// Keeps what each has to say, and the status of the first that failed.
    pub(crate) fn all(results: impl IntoIterator<Item = Result<(), Self>>) -> Result<(), Self> {
        let join = |first: Self, next: Self| Self { text: first.text + &next.text, ..first };
        results.into_iter().filter_map(Result::err).reduce(join).map_or(Ok(()), Err)
    }

    pub(crate) fn report(self) -> ExitCode {
        // If standard error is closed too, the status is all that can be said.
        _ = io::stderr().write_all(self.text.as_bytes());
        ExitCode::from(self.status)
    }
}

/// The end of a message about `error`, which names the limits that may have caused it.
fn limit_behind(error: &io::Error) -> String {
    match (error.kind(), sys::file_size_limit()) {
        (ErrorKind::FileTooLarge, Some(limit)) => {
            format!("; the file size limit is {limit} bytes (ulimit -f)")
        }
        // The first is how a thread is refused its stack.
        (ErrorKind::WouldBlock | ErrorKind::OutOfMemory, _) => sys::memory_limits().to_owned(),
        _ => String::new(),
    }
}

/// `error`, with [`limit_behind`] it.
pub(crate) fn explained(error: &io::Error) -> String {
    format!("{error}{}", limit_behind(error))
}

impl From<SourceError> for Failure {
    fn from(error: SourceError) -> Self {
        Self { status: 2, text: format!("{error}\n") }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Output(cause) if cause.kind() == ErrorKind::BrokenPipe => Self::signal(SIGPIPE),
            Error::Output(ref cause) => Self::run(format!("{error}{}", limit_behind(cause))),
            Error::OutOfRange { .. } | Error::Arguments { .. } => Self::usage(error),
            _ => Self::run(error),
        }
    }
}
