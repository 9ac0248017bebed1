//! The one facade over every atomic, lock and cell of the protocol, shared by the Exuvia crates.
//!
//! Under `cfg(loom)` these are loom's types, so the models check the code that ships. It is not part
//! of the public API.

#![allow(missing_docs)]

#[cfg(loom)]
mod atomics;
mod thread_set;

pub use imp::*;
pub use std::sync::Arc;
pub use std::sync::atomic::Ordering;
pub use thread_set::ThreadSet;

#[cfg(not(loom))]
mod imp {
    use std::time::Duration;

    pub use parking_lot::{Condvar, Mutex, MutexGuard};
    pub use std::cell::Cell;
    pub use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, fence};

    /// Sleeps on `condvar` until `ready` holds.
    pub fn wait_until<'a, T>(
        condvar: &Condvar,
        mut guard: MutexGuard<'a, T>,
        mut ready: impl FnMut(&T) -> bool,
    ) -> MutexGuard<'a, T> {
        condvar.wait_while(&mut guard, |value| !ready(value));
        guard
    }

    /// Sleeps on `condvar` once, and says whether `timeout` passed.
    pub fn wait_for<'a, T>(
        condvar: &Condvar,
        mut guard: MutexGuard<'a, T>,
        timeout: Duration,
    ) -> (MutexGuard<'a, T>, bool) {
        let timed_out = condvar.wait_for(&mut guard, timeout).timed_out();
        (guard, timed_out)
    }

    /// Waits for another thread to finish a short step, at no cost to that thread.
    #[derive(Default)]
    pub struct Backoff {
        tries: u32,
    }

    impl Backoff {
        const SPINS: u32 = 200;
        const FIRST_NAP: Duration = Duration::from_micros(10);
        const NAP_DOUBLINGS: u32 = 6;

        pub fn snooze(&mut self) {
            match self.tries.checked_sub(Self::SPINS) {
                None => std::hint::spin_loop(),
                // The other thread may need this core. Yielding would give it a whole time slice.
                Some(naps) => {
                    std::thread::sleep(Self::FIRST_NAP * (1 << (naps / 4).min(Self::NAP_DOUBLINGS)))
                }
            }
            self.tries = self.tries.saturating_add(1);
        }
    }
}

#[cfg(loom)]
mod imp {
    use std::sync::PoisonError;

    pub use super::atomics::{AtomicU32, AtomicU64, AtomicUsize};
    pub use loom::cell::Cell;
    pub use loom::sync::atomic::{AtomicBool, AtomicPtr, fence};
    pub use loom::sync::{Condvar, MutexGuard};

    /// Loom's mutex with parking_lot's interface.
    #[derive(Debug, Default)]
    pub struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> MutexGuard<'_, T> {
            self.0.lock().unwrap_or_else(PoisonError::into_inner)
        }

        pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
            self.0.try_lock().ok()
        }
    }

    pub fn wait_until<'a, T>(
        condvar: &Condvar,
        mut guard: MutexGuard<'a, T>,
        mut ready: impl FnMut(&T) -> bool,
    ) -> MutexGuard<'a, T> {
        while !ready(&guard) {
            guard = condvar.wait(guard).unwrap_or_else(PoisonError::into_inner);
        }
        guard
    }

    pub fn wait_for<'a, T>(
        condvar: &Condvar,
        guard: MutexGuard<'a, T>,
        _timeout: std::time::Duration,
    ) -> (MutexGuard<'a, T>, bool) {
        (condvar.wait(guard).unwrap_or_else(PoisonError::into_inner), false)
    }

    #[derive(Default)]
    pub struct Backoff {}

    impl Backoff {
        pub fn snooze(&mut self) {
            loom::thread::yield_now();
        }
    }
}
