//! How a native thread waits on a channel, in a way that deadlock detection can see.

use std::cell::Cell;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::thread;

use super::{Idle, listed};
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
    /// The owner's share of `Sleepers::entered_waiting`, under the same lock.
    entries: Cell<usize>,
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
        let this_thread = thread::current().id();
        latch.entries.set(sleepers.entered.iter().filter(|&&id| id == this_thread).count());
        sleepers.entered_waiting += latch.entries.get();
        let deadlocks = sleepers.deadlocks;
        self.report_deadlock(&mut sleepers, shared);
        while latch.state.load(Relaxed) != OPEN {
            let error = if shared.is_stopped() {
                Some(WaitError::Stopped)
            } else {
                let deadlocked = sleepers.deadlocks != deadlocks && latch.entries.get() > 0;
                deadlocked.then_some(WaitError::Deadlock)
            };
            // The exchange fails if an opener is on its way to the lock, and will touch the latch.
            if let Some(error) = error
                && latch.state.compare_exchange(ASLEEP, CLOSED, Relaxed, Relaxed).is_ok()
            {
                sleepers.entered_waiting -= latch.entries.get();
                return Err(error);
            }
            listed(&mut sleepers, state, |sleepers| self.channel_wake.wait(sleepers));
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
            sleepers.entered_waiting -= unsafe { (*latch).entries.get() };
            state.store(OPEN, Release);
            drop(sleepers);
            self.channel_wake.notify_all();
        }
    }
}
