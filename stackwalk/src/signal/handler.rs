//! The signal numbers that we handle, and what has come on each.

use super::{Context, Error, registration};
use crate::sync::{PerProcess, plain::Mutex};
use crate::sys;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

/// For each number, the fields of its [`Counters`]. They order nothing.
static COUNTERS: [[AtomicU64; 3]; sys::SIGNALS] = [const { [const { AtomicU64::new(0) }; _] }; _];

/// A signal number for which our handler is installed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signal(i32);

/// How many signals of one number the process has handled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Ours, and they ran a callback or suspended their thread.
    pub own: u64,
    /// Not ours, so they went to the handler that was there before.
    pub foreign: u64,
    /// Ours, but with nothing to do: the callback was gone, disabled, running or being replaced.
    pub dropped: u64,
}

impl Signal {
    /// Installs the handler for `SIGURG`, the usual choice for interrupts and suspension: few
    /// programs use it, and gdb passes it on in silence. lldb stops at it, but not at `SIGPROF`.
    pub fn for_interrupts() -> Result<Signal, Error> {
        Signal::install(sys::INTERRUPT_SIGNAL)
    }

    /// Installs the handler for `SIGPROF`, the usual choice for sampling.
    pub fn for_sampling() -> Result<Signal, Error> {
        Signal::install(sys::SAMPLE_SIGNAL)
    }

    /// Installs the handler for signal `number`, unless an earlier call has. It also unblocks the signal
    /// on this thread, and so on those that it starts: a launcher may have left it blocked.
    ///
    /// A signal that this library did not send goes to the handler that was there before, and is
    /// ignored if there was none. Ours stays for the life of the process: one of our signals may be
    /// pending on a thread that blocks it, and a handler installed later may chain to ours.
    pub fn install(number: i32) -> Result<Signal, Error> {
        Signal(number).ensure_installed()?;
        sys::unblock(number);
        Ok(Signal(number))
    }

    /// The signal of [`for_interrupts`](Self::for_interrupts), whose handler is installed only when a thread is first
    /// suspended with it. No thread's mask changes.
    pub const fn deferred() -> Signal {
        Signal(sys::INTERRUPT_SIGNAL)
    }

    pub(super) fn ensure_installed(self) -> Result<(), Error> {
        let number = self.0;
        static INSTALLING: PerProcess<Mutex<()>> = PerProcess::new();
        /// Its Release pairs with the Acquire outside that lock: the handler is there before a signal is sent.
        static INSTALLED: [AtomicBool; sys::SIGNALS] = [const { AtomicBool::new(false) }; _];

        if !sys::can_handle(number) {
            return Err(Error::UnusableSignal(number));
        }
        if INSTALLED[number as usize].load(Acquire) {
            return Ok(());
        }
        registration::expect_forks();
        let _installing = INSTALLING.get().lock();
        if !INSTALLED[number as usize].load(Relaxed) {
            sys::install_handler::<Signal>(number)?;
            INSTALLED[number as usize].store(true, Release);
        }
        Ok(())
    }

    pub(super) fn count(self, was_served: bool) {
        let [own, _, dropped] = &COUNTERS[self.0 as usize];
        if was_served { own } else { dropped }.fetch_add(1, Relaxed);
    }

    /// The signal's number.
    pub fn number(self) -> i32 {
        self.0
    }

    /// What the handler has seen of this signal, on all threads, since it was installed.
    pub fn counters(self) -> Counters {
        let [own, foreign, dropped] =
            COUNTERS[self.0 as usize].each_ref().map(|it| it.load(Relaxed));
        Counters { own, foreign, dropped }
    }
}

impl sys::Handler for Signal {
    fn own(number: i32, token: u32, periods: u64, context: Context<'_>) {
        Signal(number)
            .count(registration::serve((registration::ListenerId(token), periods), context));
    }

    fn foreign(number: i32) {
        let [_, foreign, _] = &COUNTERS[number as usize];
        foreign.fetch_add(1, Relaxed);
    }
}
