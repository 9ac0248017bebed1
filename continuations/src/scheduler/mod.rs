//! Runs many tasks on a few carriers.
//!
//! | module | its job |
//! | --- | --- |
//! | [`handle`] | spawn, yield, sleep: what the embedder calls |
//! | [`worker`] | a carrier's loop |
//! | [`queue`] | which task runs next, and stealing |
//! | [`stacks`] | the stack that it runs on |
//! | [`deep`] | giving back the pages of deep calls |
//! | [`idle`] | sleeping carriers and native threads, and deadlock |
//! | [`clock`] | timers and time slices |
//!
//! Spawning, switching and finishing a task touch only the carrier's own data, the task's home and
//! the channel in use. No lock is held across a switch or a safepoint.
//! `Idle::sleepers` is taken before `Clock::timers`, and `Shared::outside` before `Slab::blocks`.

mod backoff;
mod channel;
mod clock;
mod config;
mod deep;
mod handle;
mod idle;
mod job;
mod queue;
mod shared;
mod stacks;
mod task;
mod waiter;
mod worker;

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::{fmt, mem};

use stackwalk::internal::undisturbed;
use stackwalk::{Carrier, Registry};

pub use self::channel::{Channel, CloseError, WaitError};
pub use self::config::{Failure, SchedulerConfig};
pub use self::handle::{Handle, Sharing};
use self::queue::RunQueue;
use self::shared::Shared;
use self::stacks::{StackCache, Stacks};
use self::task::Status;
pub use self::task::{TaskInfo, TaskState};
use self::worker::Worker;
use crate::error::{Error, Result};
use crate::stack::slab::Budget;

/// An M:N work-stealing scheduler: its carriers, its clock, and the stacks of its tasks.
///
/// Dropping it [joins](Self::join) the threads, and then drops the tasks that are left as their
/// [`StackConfig`](crate::StackConfig) says. If one of its own tasks drops it, it only stops, and
/// the tasks are leaked. In a forked child it counts as stopped, and dropping it does nothing.
///
/// The tasks' records stay mapped until the last `Handle` and `Channel` are gone. A handle that is left on a discarded
/// stack therefore leaks them, so let tasks borrow one.
///
/// | a runnable task that is | waits at most |
/// | --- | --- |
/// | in a carrier's line | a slice for each task ahead of it |
/// | spawned or woken alone by a task that keeps running | a slice, before an idle carrier takes it |
/// | behind a task that blocks, or reaches no safepoint | three slices, before another carrier takes it, if one is free |
/// | behind a task that takes long to resume, as a deep copy does | four times that long more, up to 16 slices |
/// | waiting for its home | until the home's user parks or yields, and earlier waiters have had a turn |
///
/// A task that has been woken asks its home's user to yield after 10 µs. A user that reaches no safepoint, or waits
/// inside `stackwalk::blocking`, keeps the home for that long.
///
/// ```
/// use continuations::{Channel, Scheduler, SchedulerConfig};
/// use std::sync::Arc;
///
/// let scheduler = Scheduler::start(&stackwalk::Registry::new(), SchedulerConfig::default())?;
/// let squares = Arc::new(Channel::new(scheduler.handle(), 0));
/// for n in 1..=3 {
///     let squares = Arc::clone(&squares);
///     // SAFETY: the task holds nothing that belongs to a thread.
///     unsafe { scheduler.handle().spawn(n, move || squares.send(n * n).unwrap()) }?;
/// }
/// assert_eq!(squares.recv()? + squares.recv()? + squares.recv()?, 14);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Scheduler {
    handle: Handle,
    stacks: Arc<Stacks>,
    carriers: Vec<JoinHandle<()>>,
    clock: Option<JoinHandle<()>>,
    /// The registry holds it only weakly.
    _helper: Arc<dyn Fn() + Send + Sync>,
}

impl Scheduler {
    /// Starts the carriers, attached to `registry`, and one more thread for timers and time slices.
    /// Returns once every carrier has run its start hook.
    pub fn start(registry: &Registry, config: SchedulerConfig) -> Result<Self> {
        undisturbed(|| Self::start_threads(registry, config))
    }

    fn start_threads(registry: &Registry, config: SchedulerConfig) -> Result<Self> {
        config.check()?;
        let budget = Budget::new(config.memory_limit);
        let (queues, remotes): (Vec<_>, Vec<_>) =
            (0..config.carriers).map(|_| RunQueue::new()).unzip();
        let stacks = Arc::new(Stacks::new(registry, &config, Arc::clone(&budget))?);
        let shared = Arc::new(Shared::new(&config, remotes, budget));
        let handle = Handle { shared: Arc::clone(&shared) };
        let for_helper = Arc::clone(&shared);
        let helper: Arc<dyn Fn() + Send + Sync> = Arc::new(move || for_helper.call_for_help());
        registry.add_helper(Arc::downgrade(&helper));
        let mut scheduler =
            Self { handle, stacks, carriers: Vec::new(), clock: None, _helper: helper };

        let config = Arc::new(config);
        let (started, outcomes) = mpsc::channel();
        for (index, queue) in queues.into_iter().enumerate() {
            let (shared, stacks) = (Arc::clone(&shared), Arc::clone(&scheduler.stacks));
            let (registry, config, started) =
                (registry.clone(), Arc::clone(&config), started.clone());
            scheduler.carriers.push(spawn_thread(format!("carrier-{index}"), move || {
                let outcome = registry.attach(|carrier| {
                    let worker = Worker::new(shared, index, queue, stacks, carrier);
                    run_carrier(&worker, &config, &started)
                });
                if let Err(error) = outcome.map_err(Error::from).flatten() {
                    // Nobody listens once another carrier has failed.
                    let _ = started.send(Err(error));
                }
            })?);
        }
        stackwalk::blocking(|| outcomes.iter().take(config.carriers).collect::<Result<()>>())?;
        scheduler.clock =
            Some(spawn_thread("clock".to_owned(), move || shared.clock.run(&shared))?);
        Ok(scheduler)
    }

    /// The way to spawn tasks and make channels.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// [Stops](Handle::stop) the scheduler and waits for its threads, counted as blocked. That takes
    /// as long as the running tasks need to reach a yield. The tasks that are left stay as they are,
    /// so a process that is about to exit need not pay for dropping them.
    pub fn join(&mut self) {
        if self.handle.shared.is_left_behind() {
            return mem::forget((mem::take(&mut self.carriers), self.clock.take()));
        }
        self.handle.stop();
        let this_thread = thread::current().id();
        let carriers = self.carriers.extract_if(.., |carrier| carrier.thread().id() != this_thread);
        let wait = || {
            // The panic of a thread has been reported, and changes nothing now.
            carriers.for_each(|carrier| drop(carrier.join()));
            // Last, so that it goes on asking any task that missed the first request to yield.
            self.handle.shared.clock.quit();
            self.clock.take().map(JoinHandle::join);
        };
        undisturbed(|| stackwalk::blocking(wait));
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        self.join();
        if !self.carriers.is_empty() || self.handle.shared.is_left_behind() {
            return mem::forget(Arc::clone(&self.stacks));
        }
        let shared = &self.handle.shared;
        // Waits for a spawn from outside that began before the stop.
        drop(shared.outside.lock());
        let (mut stack_cache, carrier) =
            (StackCache::new(&self.stacks, &shared.remotes, 0), Carrier::current());
        for task in shared.records().filter(|task| task.describe().is_some()) {
            // SAFETY: it is live, and the carriers are gone. A destructor that panics has said so
            // itself, and the other tasks must still be dropped.
            let _ = panic::catch_unwind(AssertUnwindSafe(|| unsafe { stack_cache.abandon(task) }));
            // The record is not reused, because a channel may still link to it.
            task.set_status(Status::Free);
            if let Some(carrier) = carrier {
                carrier.safepoint();
            }
        }
        shared.stacks_leaked.store(self.stacks.leaked(), Relaxed);
    }
}

impl fmt::Debug for Scheduler {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Scheduler").field(&self.handle).finish()
    }
}

fn spawn_thread(name: String, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let thread = thread::Builder::new().name(name).spawn(body);
    thread.map_err(|cause| Error::Os { call: "pthread_create", cause })
}

/// The life of a carrier. It tells `started` that it has begun, or else gives an error.
fn run_carrier(
    worker: &Worker,
    config: &SchedulerConfig,
    started: &mpsc::Sender<Result<()>>,
) -> Result<()> {
    let (index, carrier) = (worker.index, worker.carrier);
    worker.remote().carrier.get_or_init(|| carrier.handle());
    let hook = AssertUnwindSafe(|| (config.on_carrier_start)(index, carrier));
    let _guard = panic::catch_unwind(hook).map_err(|_| Error::StartHookPanicked { index })?;
    started.send(Ok(())).map_err(|_| Error::Stopped)?;
    worker.run(config);
    Ok(())
}
