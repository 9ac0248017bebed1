//! Reaching threads that do not cooperate: periodic interrupts, suspension and CPU sampling.
//!
//! | service | who sends the signal | what the thread does in the handler |
//! | --- | --- | --- |
//! | [`Interrupter`] | a thread of its own, every period of wall time | runs its callback |
//! | [`Sampler`] | the kernel, every period of the thread's CPU time | runs its callback |
//! | [`Thread::suspend`] | the caller | shows its registers and waits |
//!
//! All three are one mechanism. A sender marks work as due on a thread and then signals it; the
//! handler does whatever is due. So a signal that merges with another loses nothing, and one that
//! comes late finds nothing to do. No handler is installed until one is asked for, or needed.
//!
//! ```
//! use std::sync::Arc;
//! use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
//! use std::time::Duration;
//! use stackwalk::signal::{Sampler, Signal};
//!
//! let last_pc = Arc::new(AtomicUsize::new(0));
//! let sampler = Sampler::new(Signal::for_sampling()?, Duration::from_millis(1))?;
//! let shared = last_pc.clone();
//! // SAFETY: the callback only stores to an atomic.
//! let _sampling = unsafe { sampler.register(move |at| shared.store(at.context.pc().0, Relaxed)) }?;
//! while last_pc.load(Relaxed) == 0 {}
//! # Ok::<(), stackwalk::signal::Error>(())
//! ```
//!
//! # The callback contract
//!
//! A callback runs in a signal handler, between any two instructions of its thread. It must not
//! allocate or free, take a lock, pin an epoch, touch a thread-local that is initialised lazily
//! (in a library loaded by `dlopen`, they all are), switch stacks, or call anything else that is not
//! async-signal-safe. A panic aborts the process. It runs on the interrupted stack (see
//! [`stack_room`]). It may change `errno`, and it is never re-entered.
//!
//! Windows has no signals. There the sender suspends the thread and runs the callback for it, under the same contract,
//! so a callback also uses nothing that belongs to its own thread. A [`Sampler`] gives an error.

mod interrupter;
mod number;
mod registration;
mod sampler;
mod suspend;

use crate::sys;
use std::io;
use std::time::Duration;

pub use crate::sys::{Context, Counters, stack_room};
pub use interrupter::Interrupter;
pub use number::Signal;
pub(crate) use registration::set_carrier;
pub use registration::{Disabled, Interrupt, Registration};
pub use sampler::Sampler;
pub(crate) use suspend::{ATTEMPT, suspend_any};
pub use suspend::{Suspended, Thread};

/// Why a thread could not be reached, or a service not started.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system refused a call.
    #[error("{call} failed: {cause}")]
    #[non_exhaustive]
    Os {
        /// The name of the call.
        call: &'static str,
        /// What it reported.
        cause: io::Error,
    },
    /// The number is no signal, cannot be caught, or is how the processor reports faults.
    #[error("signal {0} cannot be used to interrupt threads")]
    UnusableSignal(i32),
    /// The period would leave a thread no time to run between two signals.
    #[error("the period must be at least {MIN_PERIOD:?}")]
    PeriodTooShort,
    /// The thread has exited. Or it is the caller, and has come to its last destructors, where it can register no callback.
    #[error("the thread has exited")]
    Exited,
    /// The interrupter was started before a fork, and its thread did not come along.
    #[error("this interrupter belongs to the parent process: start another")]
    Forked,
    /// The thread did not stop by the deadline. It may have the signal blocked.
    #[error("the thread did not answer the signal in time")]
    Unanswered,
    /// The thread to suspend is the caller, so nobody would be left to resume it.
    #[error("a thread cannot suspend itself")]
    OwnThread,
}

/// The shortest period of an [`Interrupter`] or a [`Sampler`].
pub const MIN_PERIOD: Duration = Duration::from_micros(10);

fn check_period(period: Duration) -> Result<(), Error> {
    if period < MIN_PERIOD { Err(Error::PeriodTooShort) } else { Ok(()) }
}

impl From<sys::Refused> for Error {
    fn from(sys::Refused { call, cause }: sys::Refused) -> Self {
        Self::Os { call, cause }
    }
}
