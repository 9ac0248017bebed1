//! The scheduler's one extra thread: it wakes sleeping tasks and ends time slices.
//!
//! It runs no guest code and is no carrier. While every carrier sleeps, it does not tick. Nor would ticks
//! do anything while each carrier that is awake has yet to heed the last ones, as when it is blocked. The
//! clock then *dozes* until a carrier begins a slice or queues a task. It only repeats its request, at
//! intervals that double, in case a task took that and did not yield.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use stackwalk::sync::plain::{Condvar, Mutex, wait_for};

use super::Shared;
use super::queue::Remote;
use super::task::{Status, TaskRef};

/// The most timers fired per turn of the lock, which carriers need in order to set more.
const BURST: usize = 256;
const LONGEST_DOZE: Duration = Duration::from_mins(1);

/// When a wait of `duration` that starts now will end.
pub(super) fn deadline_after(duration: Duration) -> Instant {
    const CENTURY: Duration = Duration::from_hours(100 * 365 * 24);
    Instant::now() + duration.min(CENTURY)
}

#[derive(Default)]
struct Timers {
    heap: BinaryHeap<Reverse<(Instant, TaskRef)>>,
    next_tick: Option<Instant>,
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
    /// Whether the next tick is more than a slice away, if there is one. It is written under the lock.
    is_dozing: AtomicBool,
}

impl Clock {
    pub(super) fn wake_at(&self, deadline: Instant, task: TaskRef) {
        let mut timers = self.timers.lock();
        if timers.next_deadline().is_none_or(|next| deadline < next) {
            self.changed.notify_all();
        }
        timers.heap.push(Reverse((deadline, task)));
    }

    /// A task whose timer has fired is in the injector by the time this says no.
    pub(super) fn has_timers(&self) -> bool {
        !self.timers.lock().heap.is_empty()
    }

    /// Makes sure that a tick comes within a slice.
    #[inline]
    pub(super) fn keep_ticking(&self, shared: &Shared) {
        // With the swap in `schedule_tick` and the count of sleepers, all `SeqCst`: either the clock sees
        // that this carrier is awake, or the carrier sees that it dozes. A carrier that was only stalled
        // may miss the start of a doze, whose first interval is one slice.
        if self.is_dozing.load(SeqCst) {
            self.rouse(shared.time_slice);
        }
    }

    #[cold]
    fn rouse(&self, time_slice: Duration) {
        let mut timers = self.timers.lock();
        if self.is_dozing.swap(false, SeqCst) {
            timers.next_tick = Some(Instant::now() + time_slice);
            self.changed.notify_all();
        }
    }

    pub(super) fn quit(&self) {
        self.timers.lock().quit = true;
        self.changed.notify_all();
    }

    /// The body of the clock's thread.
    pub(super) fn run(&self, shared: &Shared) {
        let mut interval = shared.time_slice;
        let mut timers = self.timers.lock();
        // This thread may start late, and a tick now would cut a slice short.
        timers.next_tick = Some(deadline_after(interval));
        while !timers.quit {
            let now = Instant::now();
            let have_fired = fire_timers(&mut timers, now, shared);
            let is_tick = timers.next_tick.take_if(|tick| *tick <= now).is_some();
            if have_fired || is_tick {
                drop(timers);
                if is_tick {
                    shared.remotes.iter().for_each(Remote::tick);
                }
                // A task may be waiting behind another.
                if have_fired || shared.has_queued_tasks() {
                    shared.idle.wake_one();
                }
                timers = self.timers.lock();
                if is_tick && timers.next_tick.is_none() {
                    let next = self.schedule_tick(shared, interval);
                    interval = next.unwrap_or(shared.time_slice);
                    timers.next_tick = next.map(|interval| now + interval);
                }
            } else {
                let deadline = timers.next_tick.into_iter().chain(timers.next_deadline()).min();
                let time = deadline.map_or(Duration::MAX, |deadline| deadline - now);
                timers = wait_for(&self.changed, timers, time);
            }
        }
    }

    /// The interval until the next tick, given the last. The caller holds the lock.
    fn schedule_tick(&self, shared: &Shared, last: Duration) -> Option<Duration> {
        let was_dozing = self.is_dozing.swap(true, SeqCst);
        if shared.idle.all_asleep() {
            return None;
        }
        let dozes = shared.remotes.iter().all(Remote::is_stalled);
        self.is_dozing.store(dozes, SeqCst);
        Some(if dozes && was_dozing { LONGEST_DOZE.min(2 * last) } else { shared.time_slice })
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
