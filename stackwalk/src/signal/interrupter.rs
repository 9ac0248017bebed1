//! Interrupts by wall time, sent from a thread that does nothing else.

use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::sync::plain::{Condvar, Mutex, MutexGuard, wait_for};
use crate::sys;

use super::registration::Mailbox;
use super::{Error, Interrupt, Registration, Signal, check_period};

/// Interrupts each registered thread once a period, whether it is running or asleep.
///
/// Dropping it ends its thread. Registrations may outlive it; a signal that was already on its way
/// still runs their callback.
#[derive(Debug)]
pub struct Interrupter {
    shared: Arc<Ticker>,
    thread: Option<JoinHandle<()>>,
    forks: u32,
}

#[derive(Debug)]
struct Ticker {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug)]
struct State {
    period: Duration,
    /// When the present one did. A wait can end before its time.
    began: Instant,
    /// Weak, so that a thread unregisters or exits without taking the lock.
    targets: Vec<Weak<Mailbox>>,
    stopping: bool,
}

impl Interrupter {
    /// Starts the thread that sends `signal`. It sleeps while nobody is registered.
    pub fn start(signal: Signal, period: Duration) -> Result<Interrupter, Error> {
        check_period(period)?;
        signal.0.install()?;
        let state = Mutex::new(State {
            period,
            began: Instant::now(),
            targets: Vec::new(),
            stopping: false,
        });
        let shared = Arc::new(Ticker { state, changed: Condvar::new() });
        let for_thread = shared.clone();
        let builder = thread::Builder::new().name("interrupter".into());
        let thread = sys::undisturbed(|| builder.spawn(move || for_thread.run(signal)))
            .map_err(|cause| Error::Os { call: "pthread_create", cause })?;
        Ok(Interrupter { shared, thread: Some(thread), forks: sys::forks() })
    }

    /// In a forked child the lock may be held by a thread that did not come along.
    fn state(&self) -> Result<MutexGuard<'_, State>, Error> {
        (self.forks == sys::forks()).then(|| self.shared.state.lock()).ok_or(Error::Forked)
    }

    /// Changes the period. The one under way starts again with the new length.
    pub fn set_period(&self, period: Duration) -> Result<(), Error> {
        check_period(period)?;
        let mut state = self.state()?;
        (state.period, state.began) = (period, Instant::now());
        self.shared.changed.notify_all();
        Ok(())
    }

    /// Starts interrupting the calling thread.
    ///
    /// # Safety
    ///
    /// `callback` must keep [the callback contract](super#the-callback-contract).
    pub unsafe fn register(
        &self,
        callback: impl FnMut(&Interrupt<'_>) + 'static,
    ) -> Result<Registration, Error> {
        Registration::new(Box::new(callback), |mailbox| {
            let State { targets, began, .. } = &mut *self.state()?;
            if targets.is_empty() {
                *began = Instant::now();
                self.shared.changed.notify_all();
            }
            // Rounds prune the list, but a long period must not let it grow meanwhile.
            if targets.len() == targets.capacity() {
                targets.retain(|target| target.strong_count() > 0);
                targets.reserve(targets.len());
            }
            targets.push(Arc::downgrade(mailbox));
            Ok(None)
        })
    }
}

impl Ticker {
    fn run(&self, signal: Signal) {
        let mut state = self.state.lock();
        while !state.stopping {
            let period = if state.targets.is_empty() { Duration::MAX } else { state.period };
            let left = period.saturating_sub(state.began.elapsed());
            state = wait_for(&self.changed, state, left);
            if state.began.elapsed() >= state.period {
                state.targets.retain(|it| it.upgrade().map(|it| it.interrupt(signal)).is_some());
                state.began = Instant::now();
            }
        }
    }
}

impl Drop for Interrupter {
    fn drop(&mut self) {
        let thread = self.thread.take().expect("only this takes it");
        if self.state().map(|mut state| state.stopping = true).is_err() {
            return std::mem::forget(thread);
        }
        self.shared.changed.notify_all();
        sys::undisturbed(|| thread.join()).expect("the interrupter runs no code that can panic");
    }
}
