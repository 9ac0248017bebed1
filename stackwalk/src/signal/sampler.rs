//! Interrupts by CPU time: one timer per thread, on that thread's clock and aimed at it.

use std::time::Duration;
use std::{mem, ptr};

use super::registration::Mailbox;
use super::{Error, Interrupt, Registration, Signal, check, check_period, handler, timespec};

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
            let timer = Timer::new(self.signal, mailbox)?;
            timer.repeat(self.period)?;
            Ok(Some(timer))
        })
    }
}

/// A timer on the CPU clock of the thread that made it. The kernel would keep it past that thread's
/// exit, so the thread's listener owns it.
pub(super) struct Timer(libc::timer_t);

impl Timer {
    fn new(signal: Signal, mailbox: &Mailbox) -> Result<Timer, Error> {
        // SAFETY: all zeros is a valid `sigevent`.
        let mut event: libc::sigevent = unsafe { mem::zeroed() };
        event.sigev_notify = libc::SIGEV_THREAD_ID;
        event.sigev_notify_thread_id = mailbox.thread.id();
        event.sigev_signo = signal.number();
        event.sigev_value.sival_ptr = ptr::without_provenance_mut(handler::cookie(mailbox.id));
        let mut id = ptr::null_mut();
        // SAFETY: both pointers are valid for the call.
        check("timer_create", unsafe {
            libc::timer_create(libc::CLOCK_THREAD_CPUTIME_ID, &mut event, &mut id)
        })?;
        Ok(Timer(id))
    }

    fn repeat(&self, period: Duration) -> Result<(), Error> {
        let times = libc::itimerspec { it_interval: timespec(period), it_value: timespec(period) };
        // SAFETY: the timer exists until `self` is dropped.
        check("timer_settime", unsafe { libc::timer_settime(self.0, 0, &times, ptr::null_mut()) })
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        // SAFETY: the timer exists, and is not used again.
        unsafe { libc::timer_delete(self.0) };
    }
}
