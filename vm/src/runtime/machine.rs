//! What all the threads and tasks of one VM share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use continuations::{Channel, Handle, StackPool, TaskState};
use stackwalk::WalkOptions;

use super::{Carriers, Code, ContinuationSlot, Ending, Inspections, Output, Table};
use crate::report::{Dump, Error};

/// Tasks point at it without counting, so the [`Vm`](crate::Vm) keeps it until they have all gone.
pub(crate) struct Machine {
    pub(crate) tasks: Tasks,
    pub(crate) code: Code,
    pub(crate) ending: Arc<Ending>,
    pub(crate) inspections: Inspections,
    pub(crate) output: Output,
    pub(crate) started: Instant,
    /// Fails once the process has reached a limit on its memory.
    pub(crate) check_memory: Box<dyn Fn() -> Result<(), Error> + Send + Sync>,
    /// Takes the dump that reports a deadlock, given what `main` waits for.
    pub(crate) dump_deadlock: fn(&Machine, TaskState) -> Result<Dump, Error>,
}

/// What the built-ins for concurrency use, and where dumps and `--verify` find every stack.
pub(crate) struct Tasks {
    pub(crate) channels: Table<Channel<i64>>,
    pub(crate) continuations: Table<ContinuationSlot>,
    pub(crate) scheduler: Handle,
    /// The dedicated stacks of continuations.
    pub(crate) stacks: StackPool,
    pub(crate) carriers: Arc<Carriers>,
}

impl Tasks {
    /// The number that the guest knows the caller's carrier by: 0 for that of `main`.
    #[inline]
    pub(crate) fn carrier_number(&self) -> usize {
        self.scheduler.carrier_index().map_or(0, |index| index + 1)
    }
}

impl Machine {
    /// For a walk that gives each carrier `patience` before it interrupts.
    pub(crate) fn walk_options(&self, patience: Duration) -> WalkOptions {
        let mut options = self.code.cache.walk_options();
        if let Some(interrupts) = &mut options.interrupts {
            interrupts.patience = patience;
        }
        options
    }

    /// Ends the program with `result`, unless it has ended already. It does not wait.
    pub(crate) fn end(&self, result: Result<i64, Error>) {
        self.ending.declare(result);
        self.tasks.scheduler.stop();
    }
}
