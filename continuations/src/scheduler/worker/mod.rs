//! One carrier, as the tasks on it see it.

mod driver;

use std::cell::{Cell, RefCell};
use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use stackwalk::Carrier;

use super::queue::{Remote, RunQueue};
use super::stacks::Stacks;
use super::task::{Task, TaskRef};
use super::{SchedulerConfig, Shared};
use crate::stack::slab::Magazine;

/// A task that took long to resume runs for this many times as long, so that a slice is not spent on switching.
const WORK_PER_RESUMPTION: u32 = 4;
/// In ticks. The time may have gone on something else, such as a stopped world.
const LONGEST_EXTENSION: u32 = 16;

thread_local!(static CURRENT: Cell<*const Worker> = const { Cell::new(ptr::null()) });

/// The part of a carrier that the tasks on it use too.
pub(super) struct Worker {
    pub(super) shared: Arc<Shared>,
    pub(super) index: usize,
    pub(super) records: RefCell<Magazine>,
    queue: RunQueue,
    pub(super) stacks: Arc<Stacks>,
    task: Cell<Option<TaskRef>>,
    /// Until when this carrier is to block for the task that is about to yield.
    pending_block: Cell<Option<Instant>>,
    /// When this carrier began to resume the running task, if that had been preempted.
    resuming_since: Cell<Option<Instant>>,
    pub(super) carrier: Carrier,
}

impl Worker {
    pub(super) fn new(
        shared: Arc<Shared>,
        index: usize,
        queue: RunQueue,
        stacks: Arc<Stacks>,
        carrier: Carrier,
    ) -> Self {
        let records = RefCell::new(Magazine::new(size_of::<Task>()));
        let (task, pending_block, resuming_since) = Default::default();
        Self { shared, index, records, queue, stacks, task, pending_block, resuming_since, carrier }
    }

    /// This thread's worker.
    ///
    /// # Safety
    /// The compiler takes a thread-local's address for a constant, and would keep it across a
    /// migration. So the caller is never inlined and does not switch, and nobody keeps the result
    /// across a switch.
    #[inline(always)]
    pub(super) unsafe fn current<'a>() -> Option<&'a Self> {
        // SAFETY: the pointer is set only while `run` lasts, and that runs the caller.
        unsafe { CURRENT.get().as_ref() }
    }

    /// The task that is running, unless the caller is a hook.
    #[inline]
    pub(super) fn task(&self) -> Option<TaskRef> {
        self.task.get()
    }

    #[inline]
    pub(super) fn remote(&self) -> &Remote {
        &self.shared.remotes[self.index]
    }

    /// Queues a task to run next. If it is the only one, nobody is woken for it: its waker is
    /// likely to park at once, and if not, the next tick calls for help.
    #[inline]
    pub(super) fn push(&self, task: TaskRef) {
        let is_alone = self.queue.is_empty();
        self.queue.push_next(task);
        if is_alone {
            self.shared.clock.keep_ticking(&self.shared);
        } else {
            self.shared.idle.offer_work();
        }
    }

    /// Calls for help with whatever is queued, as the running task is about to hold the carrier.
    pub(super) fn share_work(&self) {
        if !self.queue.is_empty() {
            self.shared.idle.wake_one();
        }
    }

    /// Has this carrier block on behalf of the running task, which is about to yield.
    pub(super) fn block_after_next_yield(&self, deadline: Instant) {
        self.pending_block.set(Some(deadline));
    }

    /// Called by a task that goes on after a yield. Mounting a long chain, or copying a deep stack, can take a whole slice.
    #[inline]
    pub(super) fn make_up_for_resuming(&self) {
        let Some(since) = self.resuming_since.take() else { return };
        let ticks = extension(since.elapsed(), self.shared.time_slice);
        if ticks > 0 {
            self.begin_slice(ticks);
        }
    }

    fn begin_slice(&self, extension: u32) {
        self.carrier.take_yield_request();
        self.remote().begin_slice(extension);
        self.shared.clock.keep_ticking(&self.shared);
    }

    /// Runs tasks until the scheduler stops.
    pub(super) fn run(&self, config: &SchedulerConfig) {
        struct Installed;
        impl Drop for Installed {
            fn drop(&mut self) {
                CURRENT.set(ptr::null());
            }
        }

        CURRENT.set(self);
        let _installed = Installed;
        driver::run(self, config);
    }
}

/// How many ticks a task that took this long to resume may run through.
fn extension(resuming: Duration, time_slice: Duration) -> u32 {
    LONGEST_EXTENSION.min((WORK_PER_RESUMPTION * resuming).div_duration_f32(time_slice) as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slice_lasts_four_times_a_slow_resumption_more_up_to_a_limit() {
        let (_queue, remote) = RunQueue::new();
        for (resuming, ticks) in [(0, 1), (499, 1), (501, 2), (3_100, 7), (60_000_000, 17)] {
            remote
                .begin_slice(extension(Duration::from_micros(resuming), Duration::from_millis(2)));
            let ends_it = |_: &u32| {
                remote.tick();
                remote.is_slice_over()
            };
            assert_eq!((1..100).find(ends_it), Some(ticks), "after {resuming} µs");
        }
    }
}
