//! Locks that loom does not see, for state that orders nothing in the protocol. Outside a model they are
//! the protocol's too.
//!
//! They are std's, each a word that the kernel waits on. parking_lot keeps its waiters in one table for the
//! process, and a forked child would inherit those of threads that it does not have.

use crate::sys::keeping_errno;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{PoisonError, TryLockError};
use std::time::Duration;

pub use std::sync::MutexGuard;

/// It is not poisoned: none is held across an embedder's code that could leave its data broken.
#[derive(Debug, Default)]
pub struct Mutex<T>(std::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.try_lock().unwrap_or_else(|| self.wait())
    }

    #[cold]
    fn wait(&self) -> MutexGuard<'_, T> {
        keeping_errno(|| self.0.lock()).unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Err(TryLockError::WouldBlock) => None,
            Err(TryLockError::Poisoned(poison)) => Some(poison.into_inner()),
            Ok(guard) => Some(guard),
        }
    }
}

/// Unlike std's, it makes no system call to wake nobody.
#[derive(Debug, Default)]
pub struct Condvar {
    inner: std::sync::Condvar,
    /// Relaxed: a sleeper counts itself under the mutex, which a waker has held since.
    sleepers: AtomicUsize,
}

impl Condvar {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn notify_all(&self) {
        if self.sleepers.load(Relaxed) > 0 {
            self.inner.notify_all();
        }
    }
}

/// Sleeps on `condvar` once, for at most `timeout`.
pub fn wait_for<'a, T>(
    condvar: &Condvar,
    guard: MutexGuard<'a, T>,
    timeout: Duration,
) -> MutexGuard<'a, T> {
    condvar.sleepers.fetch_add(1, Relaxed);
    let woken = keeping_errno(|| condvar.inner.wait_timeout(guard, timeout));
    condvar.sleepers.fetch_sub(1, Relaxed);
    woken.unwrap_or_else(PoisonError::into_inner).0
}
