//! What tasks and other threads can ask of a scheduler.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fmt, thread};

use stackwalk::CarrierId;

use super::clock::deadline_after;
use super::queue::{Remote, increment};
use super::task::{Status, TaskRef};
use super::{Shared, TaskInfo, TaskState, WaitError, Worker};
use crate::error::{Error, Result};
use crate::stack::{ControlBlock, Switch};

/// A reference to a [`Scheduler`](super::Scheduler), for its tasks and for any other thread.
///
/// Clones share one counter, so where speed matters let the tasks borrow a handle.
#[derive(Clone)]
pub struct Handle {
    pub(super) shared: Arc<Shared>,
}

impl Handle {
    /// Starts a task. `label` is the embedder's own, and comes back in reports. A closure of up to
    /// 64 bytes needs no allocation.
    ///
    /// The task has its own `errno`, and its own floating-point settings, which begin as its carrier's.
    ///
    /// # Safety
    /// A task may move to another thread whenever it waits, sleeps, yields or
    /// [blocks](Self::block), together with the continuations that it is inside of. So their frames
    /// then meet the conditions of [`Portable::new`](crate::Portable::new), and no other kind of
    /// coroutine lies among them. Inside a [blocked region](stackwalk::blocking), a call that would
    /// leave the stack panics.
    /// What `body` borrows lasts until it is done with it, or the scheduler has been dropped.
    #[inline]
    pub unsafe fn spawn(&self, label: u64, body: impl FnOnce() + Send) -> Result<()> {
        let Some(worker) = self.worker() else { return self.spawn_from_outside(label, body) };
        let task = self.shared.allocate(&mut worker.records.borrow_mut())?;
        // SAFETY: just allocated.
        unsafe { task.start(label, body) };
        increment(&worker.remote().counters.spawned);
        worker.push(task);
        Ok(())
    }

    #[inline(never)]
    fn spawn_from_outside(&self, label: u64, body: impl FnOnce()) -> Result<()> {
        let running = || (!self.is_stopped()).then_some(()).ok_or(Error::Stopped);
        running()?;
        let mut outside = self.shared.outside.lock();
        // Again under the lock, so that the scheduler's drop finds every task that got past it.
        running()?;
        let task = self.shared.allocate(&mut outside)?;
        // SAFETY: just allocated.
        unsafe { task.start(label, body) };
        increment(&self.shared.spawned_outside);
        drop(outside);
        self.shared.make_runnable(task, None);
        Ok(())
    }

    /// Lets the other runnable tasks of this carrier go first. Outside a task, it yields the thread.
    ///
    /// Tasks are preempted by calling this whenever
    /// [`Carrier::take_yield_request`](stackwalk::Carrier::take_yield_request) says so.
    #[inline(always)]
    pub fn yield_now(&self) {
        let Some(control) = self.innermost() else { return stackwalk::blocking(thread::yield_now) };
        // SAFETY: `innermost` gave the fiber that we run on.
        unsafe { control.leave(Switch::Yield) };
        after_yielding();
    }

    /// Parks the calling task for at least `duration`. Outside a task, it is [`block`](Self::block).
    #[inline]
    pub fn sleep(&self, duration: Duration) -> Result<(), WaitError> {
        let Some(control) = self.innermost() else { return self.block(duration) };
        let switch = if duration.is_zero() { Switch::Yield } else { self.set_timer(duration) };
        // SAFETY: `innermost` gave the fiber that we run on.
        unsafe { control.leave(switch) };
        Ok(())
    }

    #[inline(never)]
    fn set_timer(&self, duration: Duration) -> Switch {
        let task = self.worker().and_then(Worker::task).expect("the caller is a task");
        task.set_status(Status::Sleeping);
        self.shared.clock.wake_at(deadline_after(duration), task);
        Switch::Park
    }

    /// Sleeps while holding the thread, which counts as blocked if it is a carrier. Fails as soon
    /// as the scheduler stops.
    ///
    /// A task on a compact stack that others may share leaves that stack meanwhile, as if it had
    /// parked, so it holds up nobody but its carrier. It may then go on on another thread.
    pub fn block(&self, duration: Duration) -> Result<(), WaitError> {
        if self.is_stopped() && self.worker().is_none() {
            return Err(WaitError::Stopped);
        }
        let deadline = deadline_after(duration);
        if let Some(worker) = self.worker() {
            if worker.stacks.may_be_shared()
                && let Some(control) = self.innermost()
            {
                worker.block_after_next_yield(deadline);
                // SAFETY: `innermost` gave the fiber that we run on.
                unsafe { control.leave(Switch::Yield) };
                return Ok(());
            }
            worker.share_work();
        }
        stackwalk::blocking(|| self.shared.idle.block_until(&self.shared, deadline))
    }

    /// Runs `main` with the calling native thread counted as part of the program.
    ///
    /// When every such thread waits on a channel, no task can run and none sleeps, their waits fail
    /// with [`WaitError::Deadlock`]. The tasks stay as they are, to be listed. Threads that have not
    /// entered are assumed never to help, and never see that error.
    pub fn enter<R>(&self, main: impl FnOnce() -> R) -> R {
        struct Entered<'a>(&'a Shared);
        impl Drop for Entered<'_> {
            fn drop(&mut self) {
                if !self.0.is_stopped() {
                    self.0.idle.leave(self.0);
                }
            }
        }

        // A task is counted already, and after a stop nothing can deadlock.
        let _entered = (self.worker().is_none() && !self.is_stopped()).then(|| {
            self.shared.idle.enter();
            Entered(&self.shared)
        });
        main()
    }

    /// Stops the scheduler, and does not wait for it.
    ///
    /// Running tasks are asked to yield, and no task is resumed again. Native threads that wait, or
    /// would wait, get [`WaitError::Stopped`].
    pub fn stop(&self) {
        self.shared.stop();
    }

    /// Whether the scheduler has been stopped.
    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.shared.is_stopped()
    }

    /// The number, from 0, of the carrier that runs the caller, if it is one of this scheduler's.
    #[inline]
    pub fn carrier_index(&self) -> Option<usize> {
        self.worker().map(|worker| worker.index)
    }

    /// How many tasks have been spawned so far.
    pub fn tasks_spawned(&self) -> u64 {
        let by_tasks = |remote: &Remote| remote.counters.spawned.load(Relaxed);
        self.shared.remotes.iter().map(by_tasks).sum::<u64>()
            + self.shared.spawned_outside.load(Relaxed)
    }

    /// How many dedicated stacks [could not be unwound](crate::StackConfig) when the scheduler was dropped.
    pub fn stacks_leaked(&self) -> usize {
        self.shared.stacks_leaked.load(Relaxed)
    }

    /// The counts so far. If they grow with each switch of two tasks, those have one home.
    pub fn sharing(&self) -> Sharing {
        let counters = || self.shared.remotes.iter().map(|remote| &remote.counters);
        Sharing {
            copies: counters().map(|it| it.copies.load(Relaxed)).sum(),
            waits: counters().map(|it| it.home_waits.load(Relaxed)).sum(),
        }
    }

    /// Visits every live task, in no particular order, with no lock held.
    ///
    /// The list is exact while the world is stopped, after a deadlock, and once the carriers have
    /// been joined. At other times, a task that changes meanwhile may be missed or misdescribed.
    pub fn for_each_task(&self, visit: impl FnMut(TaskInfo)) {
        if !self.shared.is_left_behind() {
            self.shared.records().filter_map(TaskRef::describe).for_each(visit);
        }
    }

    /// What the thread of `carrier` is waiting for, if anything: it is in [`block`](Self::block), or
    /// it sleeps or waits on a channel outside a task.
    pub fn carrier_wait(&self, carrier: CarrierId) -> Option<TaskState> {
        if self.shared.is_left_behind() { None } else { self.shared.idle.carrier_wait(carrier) }
    }

    /// The caller's carrier, if it is this scheduler's. It must not be kept across a switch.
    #[inline(never)]
    fn worker(&self) -> Option<&Worker> {
        // SAFETY: this function is never inlined, and does not switch.
        unsafe { self.worker_inlined() }
    }

    /// # Safety
    /// As for [`Worker::current`].
    #[inline(always)]
    pub(super) unsafe fn worker_inlined(&self) -> Option<&Worker> {
        // SAFETY: this is inlined into a function that is not, and that does not switch.
        unsafe { Worker::current() }.filter(|worker| {
            Arc::ptr_eq(&worker.shared, &self.shared) && !self.shared.is_left_behind()
        })
    }

    /// The fiber that the caller is on, if it is inside a task.
    #[inline(never)]
    fn innermost(&self) -> Option<&ControlBlock> {
        // SAFETY: this function is never inlined, and does not switch.
        let worker = unsafe { self.worker_inlined() }?;
        // SAFETY: the caller is a task, and `spawn` lets only fibers nest inside one.
        worker.task().map(|_| unsafe { ControlBlock::innermost(worker.carrier) })
    }
}

#[inline(never)]
fn after_yielding() {
    // SAFETY: this function is never inlined, and does not switch.
    unsafe { Worker::current() }.inspect(|worker| worker.make_up_for_resuming());
}

/// What it has cost tasks to share [compact stacks](super::SchedulerConfig::compact_stacks).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sharing {
    /// How often a task's frames were copied back to its home.
    pub copies: u64,
    /// How often a task was queued for a home that another was running in.
    pub waits: u64,
}

impl fmt::Debug for Handle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Handle")
            .field("carriers", &self.shared.remotes.len())
            .field("stopped", &self.is_stopped())
            .finish_non_exhaustive()
    }
}
