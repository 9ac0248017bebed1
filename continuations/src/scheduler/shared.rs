//! The state of a scheduler that all its threads share.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use crossbeam_deque::Injector;
use crossbeam_utils::CachePadded;
use stackwalk::sync::forks;
use stackwalk::sync::plain::Mutex;

use super::clock::Clock;
use super::idle::Idle;
use super::queue::Remote;
use super::task::{Status, Task, TaskRef};
use super::{SchedulerConfig, Worker};
use crate::error::{Error, Result};
use crate::stack::slab::{BATCH, Budget, Magazine, Slab};

/// What the carriers, the clock, handles and channels all hold.
pub(super) struct Shared {
    stopped: AtomicBool,
    /// What `forks` gives in the process that has the threads.
    process: u32,
    /// Whether a walk has called for an idle carrier. Relaxed: it is a hint, and the walk calls again.
    is_help_wanted: AtomicBool,
    pub(super) remotes: Box<[Remote]>,
    /// Tasks made runnable by threads that are not carriers.
    pub(super) injector: Injector<TaskRef>,
    pub(super) idle: Idle,
    pub(super) clock: CachePadded<Clock>,
    pub(super) records: CachePadded<Slab>,
    /// The records of threads that are not carriers. Under its lock, they count their spawns.
    pub(super) outside: CachePadded<Mutex<Magazine>>,
    pub(super) spawned_outside: AtomicU64,
    pub(super) stacks_leaked: AtomicUsize,
    pub(super) time_slice: Duration,
    max_tasks: usize,
}

impl Shared {
    pub(super) fn new(config: &SchedulerConfig, remotes: Vec<Remote>, budget: Arc<Budget>) -> Self {
        Self {
            stopped: AtomicBool::new(false),
            process: forks(),
            is_help_wanted: AtomicBool::new(false),
            idle: Idle::new(remotes.len()),
            remotes: remotes.into(),
            injector: Injector::new(),
            clock: CachePadded::default(),
            records: Slab::new(budget).into(),
            outside: Mutex::new(Magazine::new(size_of::<Task>())).into(),
            spawned_outside: AtomicU64::new(0),
            stacks_leaked: AtomicUsize::new(0),
            time_slice: config.time_slice,
            max_tasks: config.max_tasks,
        }
    }

    /// Whether this is a forked child. It lacks the scheduler's threads, any of which may have held a
    /// lock. So there the scheduler counts as stopped, and none of its locks may be taken.
    #[inline]
    pub(super) fn is_left_behind(&self) -> bool {
        self.process != forks()
    }

    #[inline]
    pub(super) fn is_stopped(&self) -> bool {
        // Pairs with the Release in `stop`: whoever sees the stop sees the reason recorded for it.
        self.stopped.load(Acquire) || self.is_left_behind()
    }

    pub(super) fn stop(&self) {
        if self.is_left_behind() {
            return;
        }
        self.stopped.store(true, Release);
        self.remotes.iter().for_each(Remote::expire_slice);
        self.clock.keep_ticking(self);
        self.idle.wake_all();
    }

    pub(super) fn call_for_help(&self) {
        if !self.is_stopped() {
            self.is_help_wanted.store(true, Relaxed);
            self.idle.wake_one();
        }
    }

    pub(super) fn take_call_for_help(&self) -> bool {
        self.is_help_wanted.load(Relaxed) && self.is_help_wanted.swap(false, Relaxed)
    }

    /// Queues a task that the caller has just taken from where it waited.
    #[inline]
    pub(super) fn make_runnable(&self, task: TaskRef, worker: Option<&Worker>) {
        task.set_status(Status::Runnable);
        match worker {
            Some(worker) => worker.push(task),
            None => self.inject(task),
        }
    }

    #[inline(never)]
    fn inject(&self, task: TaskRef) {
        self.injector.push(task);
        self.idle.wake_one();
    }

    pub(super) fn has_queued_tasks(&self) -> bool {
        !self.injector.is_empty() || self.remotes.iter().any(|remote| remote.queued() > 0)
    }

    /// A free record.
    #[inline]
    pub(super) fn allocate(&self, magazine: &mut Magazine) -> Result<TaskRef> {
        if magazine.is_empty() {
            self.check_task_limit()?;
        }
        // SAFETY: the magazine serves this slab.
        magazine.take(&self.records).map(|cell| unsafe { TaskRef::from_raw(cell) })
    }

    #[cold]
    fn check_task_limit(&self) -> Result<()> {
        let in_magazines = 2 * BATCH * (self.remotes.len() + 1);
        if self.records.cells_lent().saturating_sub(in_magazines) >= self.max_tasks {
            return Err(Error::TooManyTasks { limit: self.max_tasks });
        }
        Ok(())
    }

    /// Every live task, among some free records.
    pub(super) fn records(&self) -> impl Iterator<Item = TaskRef> {
        // SAFETY: they are cells of this slab, and callers describe one before anything else.
        self.records.cells(size_of::<Task>()).map(|cell| unsafe { TaskRef::from_raw(cell) })
    }
}
