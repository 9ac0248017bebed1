//! A lock for a tool, which no fork waits for.

use stackwalk::internal::{settle_in, sleep};
use stackwalk::sync::forks;
use std::cell::UnsafeCell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

/// A lock that a forked child can take even if a thread of its parent held it.
#[derive(Debug)]
pub(super) struct ForkSafeLock<T> {
    /// One more than `forks()` in the process of the thread that holds it, or zero.
    holder: AtomicU32,
    value: UnsafeCell<T>,
    /// Mends a value that its holder may have left half changed.
    recover: fn(&mut T),
}

// SAFETY: one thread at a time reaches the value, in `with`.
unsafe impl<T: Send> Sync for ForkSafeLock<T> {}

// As an unpoisoned mutex is. The public types that hold one rely on it.
impl<T> std::panic::RefUnwindSafe for ForkSafeLock<T> {}

impl<T> ForkSafeLock<T> {
    pub(super) const fn new(value: T, recover: fn(&mut T)) -> Self {
        Self { holder: AtomicU32::new(0), value: UnsafeCell::new(value), recover }
    }

    pub(super) fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        struct Unlock<'a>(&'a AtomicU32);
        impl Drop for Unlock<'_> {
            fn drop(&mut self) {
                // Pairs with the Acquire below: the next holder sees the value as we left it.
                self.0.store(0, Release);
            }
        }

        settle_in();
        let us = forks() + 1;
        let take = |holder| (holder != us).then_some(us);
        let previous = loop {
            match self.holder.fetch_update(Acquire, Relaxed, take) {
                Ok(previous) => break previous,
                Err(_) => sleep(Duration::from_micros(20)),
            }
        };
        let _unlock = Unlock(&self.holder);
        // SAFETY: no other thread of this process holds the lock.
        let value = unsafe { &mut *self.value.get() };
        if previous != 0 {
            (self.recover)(value);
        }
        work(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lock_held_in_another_process_is_taken_and_its_value_mended_once() {
        let lock = ForkSafeLock::new(0, |mended| *mended += 1);
        lock.holder.store(forks() + 2, Relaxed);
        assert_eq!([(); 2].map(|()| lock.with(|mended| *mended)), [1, 1]);
    }
}
