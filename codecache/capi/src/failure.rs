//! Turns errors and panics into a status and a message.

use crate::status::exuvia_status::{self, *};
use codecache::Error;
use stackwalk::internal::Misuse;
use stackwalk::internal::{tsan, undisturbed, using_thread_locals};
use std::any::Any;
use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::fmt::Display;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

const MESSAGE_BYTES: usize = 512;

// It has no destructor, which would keep a plug-in from being unloaded.
thread_local!(static MESSAGE: Cell<[u8; MESSAGE_BYTES]> = const { Cell::new([0; _]) });

/// A failure whose message has been left for `exuvia_last_error`.
#[derive(Debug)]
pub(crate) struct Failed(exuvia_status);

pub(crate) type Result<T = ()> = std::result::Result<T, Failed>;

pub(crate) fn message() -> *const c_char {
    using_thread_locals(|| MESSAGE.with(Cell::as_ptr).cast())
}

/// Prints the message of this thread's last failure.
#[cold]
pub(crate) fn abort() -> ! {
    // SAFETY: the message ends in a zero.
    let why = unsafe { CStr::from_ptr(message()) }.to_string_lossy();
    let _ = undisturbed(|| writeln!(std::io::stderr(), "exuvia: {why}"));
    std::process::abort()
}

// Never inlined: the caller may have been on another thread a moment ago.
#[cold]
#[inline(never)]
pub(crate) fn fail(status: exuvia_status, why: impl Display) -> Failed {
    let (why, mut message) = (why.to_string(), [0; MESSAGE_BYTES]);
    let len = why.floor_char_boundary(MESSAGE_BYTES - 1);
    message[..len].copy_from_slice(&why.as_bytes()[..len]);
    MESSAGE.set(message);
    Failed(status)
}

pub(crate) fn bad_argument(why: impl Display) -> Failed {
    fail(EXUVIA_BAD_ARGUMENT, why)
}

/// The body of an exported function. It keeps `errno`, and is no cancellation point.
#[inline(always)]
pub(crate) fn guard(work: impl FnOnce() -> Result) -> exuvia_status {
    tsan::detect();
    undisturbed(|| {
        let _ours = tsan::InLibrary::managing();
        status_of(work)
    })
}

/// The same for a function that running code calls often, or whose callback may switch stacks. It makes no system call
/// but on a slow path of `stackwalk`, which guards itself.
#[inline(always)]
pub(crate) fn hot_guard(work: impl FnOnce() -> Result) -> exuvia_status {
    using_thread_locals(|| {
        let _ours = tsan::InLibrary::running();
        status_of(work)
    })
}

/// For a function in whose callback the thread may exit or be cancelled, which unwinds in a way that must not be caught.
/// It is never inlined, so that the exported function has nothing to clean up, and lets only that kind through.
#[inline(never)]
pub(crate) fn open_guard(work: impl FnOnce() -> Result) -> exuvia_status {
    let _ours = tsan::InLibrary::running();
    work().map_or_else(|Failed(status)| status, |()| EXUVIA_OK)
}

#[inline(always)]
fn status_of(work: impl FnOnce() -> Result) -> exuvia_status {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => EXUVIA_OK,
        Ok(Err(Failed(status))) => status,
        Err(panic) => report(panic).0,
    }
}

#[cold]
#[inline(never)]
fn report(panic: Box<dyn Any + Send>) -> Failed {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    fail(EXUVIA_INTERNAL, text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic"))
}

impl From<Misuse> for Failed {
    fn from(why: Misuse) -> Self {
        fail(EXUVIA_BAD_STATE, why)
    }
}

impl From<stackwalk::Error> for Failed {
    fn from(error: stackwalk::Error) -> Self {
        use stackwalk::Error::*;
        match error {
            TooManyStacks => fail(EXUVIA_FULL, error),
            StackOverlaps { .. } | StackNotAdded { .. } => bad_argument(error),
            Unreachable { .. } | ThreadNotExamined { .. } | WalkLeftOpen { .. } => {
                fail(EXUVIA_TIMED_OUT, error)
            }
            Os { .. } => fail(EXUVIA_SYSTEM, error),
            _ => fail(EXUVIA_BAD_STATE, error),
        }
    }
}

impl From<Error> for Failed {
    fn from(error: Error) -> Self {
        match error {
            Error::Registry(error) => error.into(),
            Error::Full { .. } | Error::NoRoomForData { .. } | Error::NoRoomForPads(_) => {
                fail(EXUVIA_FULL, error)
            }
            Error::Freed(_) => fail(EXUVIA_FREED, error),
            Error::Forked | Error::NotInherited { .. } => fail(EXUVIA_FORKED, error),
            Error::Os { .. } | Error::Unwinding { .. } => fail(EXUVIA_SYSTEM, error),
            Error::Unpublished(_) => fail(EXUVIA_BAD_STATE, error),
            Error::NotPrecise(what) => {
                fail(EXUVIA_BAD_STATE, format_args!("{what} needs EXUVIA_WALKER_PRECISE"))
            }
            _ => bad_argument(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn last() -> String {
        // SAFETY: the message ends in a zero.
        unsafe { CStr::from_ptr(message()) }.to_str().unwrap().to_owned()
    }

    #[test]
    fn panic_becomes_a_status_and_a_long_message_is_cut_between_characters() {
        assert_eq!((guard(|| panic!("{}", 7)), last()), (EXUVIA_INTERNAL, "7".into()));
        assert_eq!(guard(|| Err(bad_argument("é".repeat(400)))), EXUVIA_BAD_ARGUMENT);
        assert_eq!(last(), "é".repeat(255));
    }
}
