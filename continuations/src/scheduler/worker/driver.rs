//! The loop of one carrier.

use std::panic::{self, AssertUnwindSafe};
use std::time::{Duration, Instant};
use std::{hint, ptr};

use stackwalk::Carrier;
use stackwalk::sync::Backoff;

use super::Worker;
use crate::scheduler::idle::Wakeup;
use crate::scheduler::queue::{Remote, increment};
use crate::scheduler::stacks::StackCache;
use crate::scheduler::task::{Departure, Status, TaskRef};
use crate::scheduler::{Failure, SchedulerConfig, Shared};
use crate::stack::{Exit, Order, Switch};
use crate::sys::Errno;

/// How long a carrier looks for work before it sleeps: about what waking it would cost.
const SEARCH_TIME: Duration = Duration::from_micros(20);
/// How long a carrier sleeps before it gives back the memory of finished tasks.
const TRIM_AFTER_SLEEPING: Duration = Duration::from_millis(50);
/// How often a carrier that never sleeps that long does so.
const TRIM_WHILE_BUSY: Duration = Duration::from_secs(1);

/// Runs tasks until the scheduler stops.
pub(super) fn run(worker: &Worker, config: &SchedulerConfig) {
    let mut driver = Driver {
        worker,
        shared: &worker.shared,
        remote: worker.remote(),
        carrier: worker.carrier,
        config,
        stack_cache: StackCache::new(&worker.stacks, &worker.shared.remotes, worker.index),
        errno: Errno::of_this_thread(),
        trimmed_at: Instant::now(),
        is_trimmed: true,
    };
    driver.run();
}

/// The part of a carrier that only its loop uses.
struct Driver<'a> {
    worker: &'a Worker,
    shared: &'a Shared,
    remote: &'a Remote,
    carrier: Carrier,
    config: &'a SchedulerConfig,
    stack_cache: StackCache<'a>,
    errno: Errno,
    trimmed_at: Instant,
    /// Whether no task has run here since then.
    is_trimmed: bool,
}

impl Driver<'_> {
    /// The switch is inlined here: after it, each return would be mispredicted.
    fn run(&mut self) {
        while !self.shared.is_stopped() {
            if self.remote.is_slice_over() {
                self.end_slice();
            }
            if let Some(task) = self.worker.queue.pop().or_else(|| self.find_work()) {
                self.run_task(task);
            }
        }
    }

    #[inline(always)]
    fn run_task(&mut self, task: TaskRef) {
        if task.is_on_carrier() {
            self.await_switch(task);
        }
        increment(&self.remote.counters.switches);
        self.is_trimmed = false;
        self.worker.resuming_since.set(task.has_departed(Departure::Preempted).then(Instant::now));
        // SAFETY: it came from a run queue, has left its last carrier, and runs next.
        let ready = match unsafe { self.stack_cache.prepare(task) } {
            Ok(Some(ready)) => ready,
            // Nothing was mounted, so nothing has been a safepoint.
            Ok(None) => return self.carrier.safepoint(),
            Err(error) => {
                self.report(task, Failure::NoStack(error));
                return self.shared.stop();
            }
        };
        task.set_on_carrier(true);
        task.set_status(Status::Running);
        self.worker.task.set(Some(task));
        let (fiber, errno) = (ready.fiber, &self.errno);
        let restore_errno = || errno.set(fiber.errno.get());
        // SAFETY: `prepare` made us the owner, with the bytes at home, and a carrier catches every panic.
        let exit = unsafe {
            fiber.switch_to(
                Order::GoOn,
                self.carrier,
                self.stack_cache.float_control,
                restore_errno,
            )
        };
        fiber.errno.set(errno.get());
        self.worker.task.set(None);
        if self.shared.is_left_behind() {
            return;
        }

        if let Exit::Left(switch) = exit {
            let departure = match switch {
                Switch::Yield if self.remote.is_slice_over() => Departure::Preempted,
                Switch::Yield => Departure::Yielded,
                _ => Departure::Parked,
            };
            // SAFETY: it is on this carrier until the next line.
            let successor = unsafe { self.stack_cache.park(task, ready, departure) };
            task.set_on_carrier(false);
            successor.inspect(|&successor| self.worker.push(successor));
            if switch == Switch::Yield {
                self.requeue(task);
            }
        } else {
            // SAFETY: it has ended.
            let successor = unsafe { self.stack_cache.finish(task, ready) };
            successor.inspect(|&successor| self.worker.push(successor));
            if let Exit::Panicked(payload) = exit {
                self.report(task, Failure::Panic(*payload));
            }
            self.free(task);
        }
    }

    /// The task was woken before it had finished parking. Its carrier may be stopped by a walk.
    #[cold]
    fn await_switch(&self, task: TaskRef) {
        let mut backoff = Backoff::default();
        stackwalk::blocking(|| {
            while task.is_on_carrier() {
                backoff.snooze();
            }
        });
    }

    /// Holds this carrier as `task` would have, and then runs it next.
    #[cold]
    fn block_for(&self, task: TaskRef, deadline: Instant) {
        task.set_status(Status::Sleeping);
        self.worker.share_work();
        // If the scheduler has stopped, the task is never resumed.
        let _ = stackwalk::blocking(|| self.shared.idle.block_until(self.shared, deadline));
        task.set_status(Status::Runnable);
        self.worker.push(task);
    }

    fn requeue(&self, task: TaskRef) {
        if let Some(deadline) = self.worker.pending_block.take() {
            return self.block_for(task, deadline);
        }
        task.set_status(Status::Runnable);
        if self.remote.is_slice_over() {
            self.rotate_queues();
        }
        let is_alone = self.worker.queue.is_empty();
        self.worker.queue.push_last(task, &self.shared.injector);
        if !is_alone {
            self.shared.idle.offer_work();
        }
    }

    #[inline]
    fn free(&self, task: TaskRef) {
        task.set_status(Status::Free);
        // SAFETY: the task has ended, so it is in no queue, and its fiber is gone.
        unsafe { self.worker.records.borrow_mut().give(&self.shared.records, task.into_raw()) };
    }

    #[cold]
    fn report(&self, task: TaskRef, failure: Failure) {
        let label = task.describe().expect("the task is live").label;
        // A hook that panics has said so itself, and the carrier is still needed.
        let _ = panic::catch_unwind(AssertUnwindSafe(|| (self.config.on_failure)(label, failure)));
    }

    #[cold]
    fn end_slice(&mut self) {
        self.rotate_queues();
        self.worker.begin_slice(0);
        if self.trimmed_at.elapsed() >= TRIM_WHILE_BUSY {
            self.trim();
        }
    }

    /// There may be a million tasks to move, which must not hold up a walk.
    fn rotate_queues(&self) {
        let Shared { injector, remotes, .. } = self.shared;
        let others = remotes.iter().filter(|&remote| !ptr::eq(remote, self.remote));
        stackwalk::blocking(|| self.worker.queue.end_slice(injector, others));
    }

    fn trim(&mut self) {
        self.worker.records.borrow_mut().flush(&self.shared.records);
        self.carrier.blocking(|| self.shared.records.trim());
        self.stack_cache.trim(self.carrier, |task| self.worker.push(task));
        self.trimmed_at = Instant::now();
        self.is_trimmed = true;
    }

    /// Searches, and sleeps, until there is a task or the scheduler stops.
    #[inline(never)]
    fn find_work(&mut self) -> Option<TaskRef> {
        let Shared { idle, injector, clock, .. } = self.shared;
        if let Some(task) = self.worker.queue.take_injected(injector) {
            return Some(task);
        }
        // One carrier that keeps looking is enough, and others may need its processor.
        let mut spin_time = if idle.begin_search() == 0 { SEARCH_TIME } else { Duration::ZERO };
        while !self.shared.is_stopped() {
            if let Some(task) = self.search(spin_time) {
                idle.end_search(self.shared);
                self.worker.begin_slice(0);
                return Some(task);
            }
            if self.shared.take_call_for_help() {
                // Not while it counts as searching, which would keep the others asleep.
                idle.end_search(self.shared);
                self.help_walk();
                break;
            }
            let until = (!self.is_trimmed).then(|| Instant::now() + TRIM_AFTER_SLEEPING);
            let (shared, index) = (self.shared, self.worker.index);
            let wakeup = self.carrier.blocking(|| idle.sleep(shared, index, until));
            clock.keep_ticking(shared);
            if wakeup == Wakeup::TimedOut {
                idle.end_search(self.shared);
                self.worker.begin_slice(0);
                self.trim();
                break;
            }
            spin_time = SEARCH_TIME;
        }
        None
    }

    /// Until there is a task to run.
    #[cold]
    fn help_walk(&self) {
        self.worker
            .stacks
            .registry()
            .help(|| self.shared.is_stopped() || self.shared.has_queued_tasks());
        self.worker.begin_slice(0);
    }

    fn search(&self, spin_time: Duration) -> Option<TaskRef> {
        let (queue, began) = (&self.worker.queue, Instant::now());
        let (before, after) = self.shared.remotes.split_at(self.worker.index);
        loop {
            let mut victims = after[1..].iter().chain(before);
            let task = queue.take_injected(&self.shared.injector);
            let task = task.or_else(|| victims.find_map(|victim| queue.steal(victim)));
            if task.is_some() || began.elapsed() >= spin_time {
                return task;
            }
            self.carrier.safepoint();
            // Each look takes cache lines from the carriers that are working.
            (0..32).for_each(|_| hint::spin_loop());
        }
    }
}
