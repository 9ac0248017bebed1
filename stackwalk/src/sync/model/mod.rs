//! Loom's types, with the same interface.

mod atomics;

use std::sync::PoisonError;

pub use atomics::{AtomicU32, AtomicU64, AtomicUsize};
pub use loom::cell::Cell;
pub use loom::sync::atomic::{AtomicBool, AtomicPtr, fence};
pub use loom::sync::{Condvar, MutexGuard};
pub(crate) use loom::{sync::RwLock, thread, thread_local};

pub const IS_MODEL: bool = true;

thread_local! {
    pub(crate) static CARRIER: Cell<*const ()> = Cell::new(std::ptr::null());
    pub(crate) static MEMBERSHIPS: Cell<*const ()> = Cell::new(std::ptr::null());
    pub(crate) static CALLS: Cell<*const ()> = Cell::new(std::ptr::null());
    pub(crate) static LAST_CALL: Cell<*const ()> = Cell::new(std::ptr::null());
}

pub use crate::sys::{ON_FOREIGN_FIBERS, end_thread};
pub use crate::sys::{PlayedProcess, PlayedThread};

/// Loom's mutex, never poisoned.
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

pub fn wait_for<'a, T>(
    condvar: &Condvar,
    guard: MutexGuard<'a, T>,
    _timeout: std::time::Duration,
) -> MutexGuard<'a, T> {
    condvar.wait(guard).unwrap_or_else(PoisonError::into_inner)
}

#[derive(Default)]
pub struct Backoff {}

impl Backoff {
    pub fn snooze(&mut self) {
        loom::thread::yield_now();
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ThreadToken(thread::ThreadId);

impl ThreadToken {
    pub(crate) fn current() -> Self {
        Self(thread::current().id())
    }
}
