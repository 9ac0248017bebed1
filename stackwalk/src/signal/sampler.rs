//! Interrupts by CPU time: one timer per thread, on that thread's clock and aimed at it.

use super::{Error, Interrupt, Registration, Signal, check_period};
use crate::sys::CpuTimer;
use std::time::Duration;

/// Interrupts each registered thread whenever it has used another period of CPU time. A thread that
/// sleeps is left alone, and no thread is started.
///
/// The kernel checks CPU timers at its tick, commonly 250 times a second. With a shorter period one
/// call stands for several: weight it by [`Interrupt::periods`].
#[derive(Clone, Copy, Debug)]
pub struct Sampler {
    signal: Signal,
    period: Duration,
}

impl Sampler {
    /// A sampler that sends `signal` once per `period` of a thread's CPU time.
    pub fn new(signal: Signal, period: Duration) -> Result<Sampler, Error> {
        check_period(period).map(|()| Sampler { signal, period })
    }

    /// Starts sampling the calling thread.
    ///
    /// # Safety
    ///
    /// `callback` must keep [the callback contract](super#the-callback-contract).
    pub unsafe fn register(
        &self,
        callback: impl FnMut(&Interrupt<'_>) + 'static,
    ) -> Result<Registration, Error> {
        Registration::new(Box::new(callback), |mailbox| {
            Ok(Some(CpuTimer::start(self.signal.0, mailbox.id.0, self.period)?))
        })
    }
}
