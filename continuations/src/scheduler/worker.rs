//! The loop of one carrier.

use std::cell::{Cell, RefCell};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{hint, ptr};

use stackwalk::Carrier;
use stackwalk::sync::Backoff;

use super::idle::Awakening;
use super::lodging::{Lodging, Stacks};
use super::queue::{Lane, RunQueue};
use super::task::{Status, Task, TaskRef};
use super::{Failure, SchedulerConfig, Shared};
use crate::fiber::{Exit, Root, Switch};
use crate::slab::Magazine;

/// How long a carrier looks for work before it sleeps: about what waking it would cost.
const SEARCH_TIME: Duration = Duration::from_micros(20);
/// How long a carrier sleeps before it gives back the memory of finished tasks.
const TIDY_AFTER_SLEEPING: Duration = Duration::from_millis(50);
/// How often a carrier that never sleeps that long does so.
const TIDY_WHILE_BUSY: Duration = Duration::from_secs(1);

thread_local!(static CURRENT: Cell<*const Worker> = const { Cell::new(ptr::null()) });

/// The part of a carrier that the tasks on it use too.
pub(super) struct Worker {
    pub(super) shared: Arc<Shared>,
    pub(super) index: usize,
    pub(super) records: RefCell<Magazine>,
    queue: RunQueue,
    stacks: Arc<Stacks>,
    task: Cell<Option<TaskRef>>,
    /// Until when this carrier is to block for the task that is about to yield.
    pending_block: Cell<Option<Instant>>,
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
        let (task, pending_block) = (Cell::new(None), Cell::new(None));
        Self { shared, index, records, queue, stacks, task, pending_block, carrier }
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

    /// # Safety
    /// The caller is the running task, and uses the result only on the fiber that it is on now.
    #[inline(always)]
    pub(super) unsafe fn innermost<'a>(&self) -> &'a Root {
        // SAFETY: only fibers nest inside a task, as `Handle::spawn` requires.
        unsafe { Root::innermost(self.carrier) }
    }

    /// The task that is running, unless the caller is a hook.
    #[inline]
    pub(super) fn task(&self) -> Option<TaskRef> {
        self.task.get()
    }

    #[inline]
    pub(super) fn lane(&self) -> &Lane {
        &self.shared.lanes[self.index]
    }

    /// Queues a task to run next. If it is the only one, nobody is woken for it: its waker is
    /// likely to park at once, and if not, the next tick calls for help.
    #[inline]
    pub(super) fn push(&self, task: TaskRef) {
        let is_alone = self.queue.is_empty();
        self.queue.push_fresh(task);
        if !is_alone {
            self.shared.idle.offer_work();
        }
    }

    /// Calls for help with whatever is queued, as the running task is about to hold the carrier.
    pub(super) fn share_work(&self) {
        if !self.queue.is_empty() {
            self.shared.idle.wake_one();
        }
    }

    /// If the running task may have neighbours in its home, arranges for this carrier to block on its
    /// behalf once it has yielded, and says so.
    pub(super) fn block_after_leaving(&self, deadline: Instant) -> bool {
        let must_leave = self.task().is_some() && self.stacks.may_be_shared();
        self.pending_block.set(must_leave.then_some(deadline));
        must_leave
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
        let mut driver = Driver {
            worker: self,
            shared: &self.shared,
            lane: self.lane(),
            carrier: self.carrier,
            config,
            lodging: Lodging::new(&self.stacks),
            tidied: Instant::now(),
            is_tidy: true,
        };
        driver.run();
    }
}

/// The part of a carrier that only its loop uses.
struct Driver<'a> {
    worker: &'a Worker,
    shared: &'a Shared,
    lane: &'a Lane,
    carrier: Carrier,
    config: &'a SchedulerConfig,
    lodging: Lodging<'a>,
    tidied: Instant,
    /// Whether no task has run here since then.
    is_tidy: bool,
}

impl Driver<'_> {
    /// The switch is inlined here: after it, each return would be mispredicted.
    fn run(&mut self) {
        while !self.shared.is_stopped() {
            if self.lane.is_slice_over() {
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
        self.lane.note_switch();
        self.is_tidy = false;
        // SAFETY: it came from a run queue, has left its last carrier, and runs next.
        let seat = match unsafe { self.lodging.seat(task) } {
            Ok(Some(seat)) => seat,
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
        // SAFETY: the seat makes us the owner, with the bytes at home.
        let exit = unsafe { seat.fiber.run(self.carrier) };
        self.worker.task.set(None);

        if let Exit::Left(switch) = exit {
            let successor = self.lodging.vacate(seat);
            task.set_on_carrier(false);
            successor.inspect(|&successor| self.worker.push(successor));
            if switch == Switch::Yield {
                self.requeue(task);
            }
        } else {
            // SAFETY: it has ended.
            let successor = unsafe { self.lodging.retire(task, seat) };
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
        if self.lane.is_slice_over() {
            self.line_up();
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
        // SAFETY: the task has ended, so it is in no queue, and its body is gone.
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
        self.line_up();
        self.begin_slice();
        if self.tidied.elapsed() >= TIDY_WHILE_BUSY {
            self.tidy();
        }
    }

    /// There may be a million tasks to move, which must not hold up a walk.
    fn line_up(&self) {
        let Shared { injector, lanes, .. } = self.shared;
        let others = lanes.iter().filter(|&lane| !ptr::eq(lane, self.lane));
        stackwalk::blocking(|| self.worker.queue.end_slice(injector, others));
    }

    fn begin_slice(&self) {
        self.carrier.take_yield_request();
        self.lane.begin_slice();
    }

    fn tidy(&mut self) {
        self.worker.records.borrow_mut().flush(&self.shared.records);
        self.carrier.blocking(|| self.shared.records.trim());
        self.lodging.tidy(self.carrier, |task| self.worker.push(task));
        self.tidied = Instant::now();
        self.is_tidy = true;
    }

    /// Searches, and sleeps, until there is a task or the scheduler stops.
    #[inline(never)]
    fn find_work(&mut self) -> Option<TaskRef> {
        let Shared { idle, injector, clock, .. } = self.shared;
        if let Some(task) = self.worker.queue.take_injected(injector) {
            return Some(task);
        }
        // One carrier that keeps looking is enough, and others may need its processor.
        let mut patience = if idle.begin_search() == 0 { SEARCH_TIME } else { Duration::ZERO };
        while !self.shared.is_stopped() {
            if let Some(task) = self.search(patience) {
                idle.end_search(self.shared);
                self.begin_slice();
                return Some(task);
            }
            let until = (!self.is_tidy).then(|| Instant::now() + TIDY_AFTER_SLEEPING);
            let (shared, index) = (self.shared, self.worker.index);
            let awakening = self.carrier.blocking(|| idle.sleep(shared, index, until));
            clock.keep_ticking();
            if awakening == Awakening::TimedOut {
                // Not while it counts as searching, which would keep the others asleep.
                idle.end_search(self.shared);
                self.begin_slice();
                self.tidy();
                break;
            }
            patience = SEARCH_TIME;
        }
        None
    }

    fn search(&self, patience: Duration) -> Option<TaskRef> {
        let (queue, began) = (&self.worker.queue, Instant::now());
        let (before, after) = self.shared.lanes.split_at(self.worker.index);
        loop {
            let mut victims = after[1..].iter().chain(before);
            let task = queue.take_injected(&self.shared.injector);
            let task = task.or_else(|| victims.find_map(|victim| queue.steal(victim)));
            if task.is_some() || began.elapsed() >= patience {
                return task;
            }
            self.carrier.safepoint();
            // Each look takes cache lines from the carriers that are working.
            (0..32).for_each(|_| hint::spin_loop());
        }
    }
}
