//! How a native thread waits on a channel, in a way that deadlock detection can see.

use std::cell::Cell;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::thread;
use std::time::Duration;

use stackwalk::sync::plain::Condvar;

use super::{Idle, Sleepers, wait_listed};
use crate::scheduler::{Shared, TaskState, WaitError};

const CLOSED: u8 = 0;
const ASLEEP: u8 = 1;
/// The opener found the owner asleep, and has yet to take the lock.
const OPENING: u8 = 2;
const OPEN: u8 = 3;

/// What a native thread waits behind. It lies on that thread's stack, so opening it must be the
/// last thing that anyone else does with it.
#[derive(Default)]
pub(crate) struct Latch {
    state: AtomicU8,
    /// Whether the owner counts in `Sleepers::entered_waiting`, under the same lock.
    has_entered: Cell<bool>,
    /// Its own, so that opening one latch wakes one thread.
    changed: Condvar,
}

/// A latch whose owner sleeps. It leaves `Sleepers::latches` before that owner goes on.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Sleeping(*const Latch);

// SAFETY: it is used only to notify, which any thread may do.
unsafe impl Send for Sleeping {}

impl Sleepers {
    pub(super) fn wake_latches(&self) {
        for &Sleeping(latch) in &self.latches {
            // SAFETY: its owner cannot go on while we hold the lock.
            unsafe { &(*latch).changed }.notify_all();
        }
    }

    fn forget(&mut self, latch: &Latch) {
        self.entered_waiting -= usize::from(latch.has_entered.get());
        self.latches.remove(&Sleeping(latch));
    }
}

impl Latch {
    pub(crate) fn is_open(&self) -> bool {
        // Pairs with the update in `open_latch`.
        self.state.load(Acquire) == OPEN
    }
}

impl Idle {
    /// Blocks the thread until `latch` is opened. After an error the latch may be awaited again.
    pub(in crate::scheduler) fn await_latch(
        &self,
        shared: &Shared,
        latch: &Latch,
        state: TaskState,
    ) -> Result<(), WaitError> {
        let mut sleepers = self.sleepers.lock();
        // The Acquire pairs with the update in `open_latch`.
        if latch.state.compare_exchange(CLOSED, ASLEEP, Relaxed, Acquire).is_err() {
            return Ok(());
        }
        latch.has_entered.set(sleepers.entered.contains_key(&thread::current().id()));
        sleepers.entered_waiting += usize::from(latch.has_entered.get());
        sleepers.latches.insert(Sleeping(latch));
        let deadlocks = sleepers.deadlocks;
        self.report_deadlock(&mut sleepers, shared);
        while latch.state.load(Relaxed) != OPEN {
            let error = if shared.is_stopped() {
                Some(WaitError::Stopped)
            } else {
                let deadlocked = sleepers.deadlocks != deadlocks && latch.has_entered.get();
                deadlocked.then_some(WaitError::Deadlock)
            };
            // The exchange fails if an opener is on its way to the lock, and will touch the latch.
            if let Some(error) = error
                && latch.state.compare_exchange(ASLEEP, CLOSED, Relaxed, Relaxed).is_ok()
            {
                sleepers.forget(latch);
                return Err(error);
            }
            sleepers = wait_listed(sleepers, state, &latch.changed, Duration::MAX);
        }
        Ok(())
    }

    /// # Safety
    /// `latch` is valid until it is open, and nobody else opens it.
    pub(crate) unsafe fn open_latch(&self, latch: *const Latch) {
        // SAFETY: the latch is not open yet.
        let state = unsafe { &(*latch).state };
        let next = |state| if state == CLOSED { OPEN } else { OPENING };
        // Pairs with the Acquire in `is_open` and `await_latch`: publishes the value handed over.
        if state.update(AcqRel, Relaxed, next) == ASLEEP {
            let mut sleepers = self.sleepers.lock();
            // SAFETY: its owner sleeps until it has seen `OPEN` under the lock.
            let latch = unsafe { &*latch };
            sleepers.forget(latch);
            state.store(OPEN, Release);
            latch.changed.notify_all();
        }
    }
}
