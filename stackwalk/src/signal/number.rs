//! The choice of a signal.

use super::Error;
use crate::sys;

/// The signal by which threads are reached. Where the system suspends threads without one, they are all the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signal(pub(crate) sys::Signal);

impl Signal {
    /// Installs the handler for `SIGURG`, the usual choice for interrupts and suspension: few
    /// programs use it, and gdb passes it on in silence. lldb stops at it, but not at `SIGPROF`.
    pub fn for_interrupts() -> Result<Signal, Error> {
        Signal::install(Signal::deferred().number())
    }

    /// Installs the handler for `SIGPROF`, the usual choice for sampling.
    pub fn for_sampling() -> Result<Signal, Error> {
        Signal::install(sys::Signal::FOR_SAMPLING.number())
    }

    /// Installs the handler for signal `number`, unless an earlier call has. It also unblocks the signal
    /// on this thread, and so on those that it starts: a launcher may have left it blocked.
    ///
    /// A signal that this library did not send goes to the handler that was there before, and is
    /// ignored if there was none. Ours stays for the life of the process: one of our signals may be
    /// pending on a thread that blocks it, and a handler installed later may chain to ours.
    pub fn install(number: i32) -> Result<Signal, Error> {
        let signal = sys::Signal::numbered(number).ok_or(Error::UnusableSignal(number))?;
        signal.install()?;
        signal.unblock();
        Ok(Signal(signal))
    }

    /// The signal of [`for_interrupts`](Self::for_interrupts), whose handler is installed only when it is first
    /// needed. No thread's mask changes.
    pub const fn deferred() -> Signal {
        Signal(sys::Signal::FOR_INTERRUPTS)
    }

    /// The signal's number, or zero on a system that has none.
    pub fn number(self) -> i32 {
        self.0.number()
    }

    /// What the handler has seen of this signal, on all threads, since it was installed.
    pub fn counters(self) -> sys::Counters {
        self.0.counters()
    }
}
