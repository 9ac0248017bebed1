//! The scheduler's one extra thread: it wakes sleeping tasks and ends time slices.
//!
//! It runs no guest code and is no carrier. While every carrier sleeps, it does not tick.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Shared;
use super::task::{Status, TaskRef};

/// The most timers fired per turn of the lock, which carriers need in order to set more.
const BURST: usize = 256;

/// When a wait of `duration` that starts now will end.
pub(super) fn deadline_after(duration: Duration) -> Instant {
    const CENTURY: Duration = Duration::from_hours(100 * 365 * 24);
    Instant::now() + duration.min(CENTURY)
}

#[derive(Default)]
struct Timers {
    heap: BinaryHeap<Reverse<(Instant, TaskRef)>>,
    quit: bool,
}

impl Timers {
    fn next_deadline(&self) -> Option<Instant> {
        self.heap.peek().map(|&Reverse((deadline, _))| deadline)
    }

    fn pop_due(&mut self, now: Instant) -> Option<TaskRef> {
        let timer = self.heap.peek_mut().filter(|timer| timer.0.0 <= now)?;
        Some(PeekMut::pop(timer).0.1)
    }
}

#[derive(Default)]
pub(super) struct Clock {
    timers: Mutex<Timers>,
    changed: Condvar,
    paused: AtomicBool,
}

impl Clock {
    pub(super) fn wake_at(&self, deadline: Instant, task: TaskRef) {
        let mut timers = self.timers.lock();
        if timers.next_deadline().is_none_or(|next| deadline < next) {
            self.changed.notify_one();
        }
        timers.heap.push(Reverse((deadline, task)));
    }

    /// A task whose timer has fired is in the injector by the time this says no.
    pub(super) fn has_timers(&self) -> bool {
        !self.timers.lock().heap.is_empty()
    }

    /// Called by a carrier that has stopped sleeping.
    pub(super) fn keep_ticking(&self) {
        // With the store in `run` and the count of sleepers, all `SeqCst`: either the clock sees
        // that this carrier is awake, or the carrier sees that the clock has paused.
        if self.paused.load(SeqCst) {
            let _timers = self.timers.lock();
            self.changed.notify_one();
        }
    }

    pub(super) fn quit(&self) {
        self.timers.lock().quit = true;
        self.changed.notify_one();
    }

    /// The body of the clock's thread.
    pub(super) fn run(&self, shared: &Shared) {
        let mut next_tick = None;
        let mut timers = self.timers.lock();
        while !timers.quit {
            let now = Instant::now();
            if fire_timers(&mut timers, now, shared) {
                MutexGuard::unlocked(&mut timers, || shared.idle.wake_one());
            }
            if next_tick.is_some_and(|tick| tick <= now) {
                MutexGuard::unlocked(&mut timers, || tick(shared));
                next_tick = None;
            }
            if next_tick.is_none() {
                self.paused.store(true, SeqCst);
                if !shared.idle.all_asleep() {
                    self.paused.store(false, SeqCst);
                    next_tick = Some(now + shared.time_slice);
                }
            }
            match next_tick.into_iter().chain(timers.next_deadline()).min() {
                _ if timers.quit => {}
                Some(deadline) => drop(self.changed.wait_until(&mut timers, deadline)),
                None => self.changed.wait(&mut timers),
            }
        }
    }
}

/// Says whether any fired.
fn fire_timers(timers: &mut Timers, now: Instant, shared: &Shared) -> bool {
    let mut fired = 0;
    while fired < BURST
        && let Some(task) = timers.pop_due(now)
    {
        task.set_status(Status::Runnable);
        shared.injector.push(task);
        fired += 1;
    }
    if timers.heap.is_empty() {
        timers.heap.shrink_to(BURST);
    }
    fired > 0
}

/// Ends every carrier's time slice, and calls for help if a task is waiting behind another.
fn tick(shared: &Shared) {
    shared.remotes.iter().for_each(|remote| remote.tick());
    if shared.has_queued_tasks() {
        shared.idle.wake_one();
    }
}
