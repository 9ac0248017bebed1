//! A scheduler's settings and hooks.

use std::any::Any;
use std::fmt;
use std::num::NonZero;
use std::time::Duration;

use stackwalk::Carrier;
use stackwalk::internal::undisturbed;

use crate::error::{Error, Result, check_range};
use crate::stack::StackConfig;
use crate::sys::{mapping_limit, physical_memory};

const MAX_CARRIERS: usize = 4096;
const MIN_HOMES: usize = 2;
const MAX_HOMES: usize = 1 << 16;

type StartHook = dyn Fn(usize, Carrier) -> Box<dyn Any> + Send + Sync;
type FailureHook = dyn Fn(u64, Failure) + Send + Sync;

/// Why a task did not run to its end.
#[derive(Debug)]
#[non_exhaustive]
pub enum Failure {
    /// It panicked, with this payload. The other tasks go on.
    Panic(Box<dyn Any + Send>),
    /// It could not be given a stack. The scheduler stops once the hook has returned.
    NoStack(Error),
}

/// What [`Scheduler::start`](super::Scheduler::start) builds.
#[must_use]
pub struct SchedulerConfig {
    pub(super) carriers: usize,
    pub(super) stacks: StackConfig,
    pub(super) homes: Option<usize>,
    spare_homes: usize,
    pub(super) time_slice: Duration,
    pub(super) max_tasks: usize,
    pub(super) memory_limit: usize,
    pub(super) on_carrier_start: Box<StartHook>,
    pub(super) on_failure: Box<FailureHook>,
}

impl Default for SchedulerConfig {
    fn default() -> Self {
        Self {
            carriers: undisturbed(std::thread::available_parallelism)
                .map_or(1, NonZero::get)
                .min(MAX_CARRIERS),
            stacks: StackConfig::default(),
            homes: None,
            spare_homes: 0,
            time_slice: Duration::from_millis(2),
            max_tasks: 1 << 24,
            memory_limit: physical_memory().map_or(usize::MAX, |bytes| bytes / 2),
            on_carrier_start: Box::new(|_, _| Box::new(())),
            on_failure: Box::new(|label, failure| {
                // The panic hook has already reported a panic.
                if let Failure::NoStack(error) = failure {
                    eprintln!("task {label} cannot run: {error}");
                }
            }),
        }
    }
}

impl SchedulerConfig {
    /// How many threads run tasks, from 1 to 4,096; by default one for each CPU.
    pub fn carriers(self, count: usize) -> Self {
        Self { carriers: count, ..self }
    }

    /// The stacks of the tasks. Those left when the scheduler is dropped count as dropped while parked.
    pub fn stacks(self, stacks: StackConfig) -> Self {
        Self { stacks, ..self }
    }

    /// Lets all tasks share a pool of `homes` stacks, from 2 to 65,536, in place of one each. Once
    /// the pool is exhausted, a parked task's live bytes are copied away while another uses its home.
    ///
    /// No more tasks than homes can run at once, and a task waits while another runs in its home.
    /// Under `ulimit -v` or `ulimit -d` the pool shrinks to a quarter of the limit.
    ///
    /// A parked task costs its live bytes, a 128-byte record and its slot in the registry. A task *reserves* its home once
    /// it has parked with over 4 KiB of frames, or has used up two time slices. Later tasks then go elsewhere, to one of
    /// the [spare homes](Self::spare_homes) if need be. But two tasks that got the same home while both were shallow and
    /// idle cannot run at once, and each switch between them copies both. That befalls one pair in as many as there are
    /// homes, and [`sharing`](super::Handle::sharing) shows it. Native code that never yields also delays the tasks that
    /// share its home.
    ///
    /// # Safety
    /// From the moment a task parks, yields or [blocks](super::Handle::block) until it runs again,
    /// nothing may use an address on its stack. So a task lends its locals to no other task or thread,
    /// and keeps no shared channel among them. The frames of a task that is dropped are discarded, if
    /// they are not unwound.
    pub unsafe fn compact_stacks(self, homes: usize) -> Self {
        Self { homes: Some(homes), ..self }
    }

    /// How many more homes [compact stacks](Self::compact_stacks) may map, so that a task which has proved busy or deep
    /// need not share its own with later ones. None by default. The total stays within 65,536.
    pub fn spare_homes(self, count: usize) -> Self {
        Self { spare_homes: count, ..self }
    }

    /// How often running tasks are asked to yield, from 50 µs to a minute; 2 ms by default.
    pub fn time_slice(self, time_slice: Duration) -> Self {
        Self { time_slice, ..self }
    }

    /// How many tasks may be alive at once; 16,777,216 by default. Carriers count in batches, so
    /// spawning never fails below the limit, and may go past it by 96 for each carrier and 96 more.
    pub fn max_tasks(self, count: usize) -> Self {
        Self { max_tasks: count, ..self }
    }

    /// The most memory for task records and the copies of compact stacks; by default half the
    /// machine's.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: bytes, ..self }
    }

    /// Runs on each carrier, with its number, before it takes a task. What it returns is dropped on
    /// the same thread, still attached, when the carrier exits.
    pub fn on_carrier_start<Guard: 'static>(
        self,
        hook: impl Fn(usize, Carrier) -> Guard + Send + Sync + 'static,
    ) -> Self {
        Self {
            on_carrier_start: Box::new(move |index, carrier| Box::new(hook(index, carrier))),
            ..self
        }
    }

    /// Runs on a carrier, outside any task, with the label of a task that has failed. By default a
    /// lack of stacks is reported on standard error.
    pub fn on_failure(self, hook: impl Fn(u64, Failure) + Send + Sync + 'static) -> Self {
        Self { on_failure: Box::new(hook), ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let slice = usize::try_from(self.time_slice.as_micros()).unwrap_or(usize::MAX);
        check_range("the time slice in microseconds", slice, 50..=60_000_000)?;
        check_range("the number of carriers", self.carriers, 1..=MAX_CARRIERS)?;
        if let Some(homes) = self.homes {
            check_range("the number of homes", homes, MIN_HOMES..=MAX_HOMES)?;
        }
        self.stacks.check()
    }

    /// How many homes to use, if any, without the spare ones and with them. They must leave room for the copies, and
    /// for the heap.
    pub(super) fn affordable_homes(&self) -> Option<[u32; 2]> {
        let affordable = (mapping_limit() / 4 / self.stacks.size).clamp(MIN_HOMES, MAX_HOMES);
        let counts = |homes: usize| [homes, homes.saturating_add(self.spare_homes)];
        self.homes.map(|homes| counts(homes).map(|count| count.min(affordable) as u32))
    }
}

impl fmt::Debug for SchedulerConfig {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("SchedulerConfig")
            .field("carriers", &self.carriers)
            .field("stacks", &self.stacks)
            .field("homes", &self.homes)
            .field("spare_homes", &self.spare_homes)
            .field("time_slice", &self.time_slice)
            .field("max_tasks", &self.max_tasks)
            .field("memory_limit", &self.memory_limit)
            .finish_non_exhaustive()
    }
}
