//! What all the threads and tasks of one VM share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use codecache::CodeCache;
use continuations::{Channel, Handle, StackPool};
use parking_lot::Mutex;
use stackwalk::WalkOptions;

use super::{Carriers, ContinuationSlot, Ending, Inspections, Output, Table};
use crate::host::{Options, Reloads};
use crate::jit::Compiler;
use crate::program::Functions;
use crate::report::Error;

/// Tasks point at it without counting, so the [`Vm`](crate::Vm) keeps it until they have all gone.
pub(crate) struct Machine {
    pub(crate) functions: Functions,
    pub(crate) channels: Table<Channel<i64>>,
    pub(crate) continuations: Table<ContinuationSlot>,
    pub(crate) scheduler: Handle,
    /// The dedicated stacks of continuations.
    pub(crate) stacks: StackPool,
    pub(crate) cache: CodeCache,
    pub(crate) compiler: Mutex<Compiler>,
    pub(crate) ending: Arc<Ending>,
    pub(crate) carriers: Arc<Carriers>,
    pub(crate) inspections: Inspections,
    pub(crate) reloads: Reloads,
    pub(crate) output: Output,
    pub(crate) options: Options,
    /// The name of the source file.
    pub(crate) file: Arc<str>,
    pub(crate) started: Instant,
}

impl Machine {
    /// The number that the guest knows the caller's carrier by: 0 for that of `main`.
    #[inline]
    pub(crate) fn carrier_number(&self) -> usize {
        self.scheduler.carrier_index().map_or(0, |index| index + 1)
    }

    /// For a walk that gives each carrier `patience` before it interrupts.
    pub(crate) fn walk_options(&self, patience: Duration) -> WalkOptions {
        let mut options = self.cache.walk_options();
        if let Some(interrupts) = &mut options.interrupts {
            interrupts.patience = patience;
        }
        options
    }

    /// Ends the program with `result`, unless it has ended already. It does not wait.
    pub(crate) fn end(&self, result: Result<i64, Error>) {
        self.ending.declare(result);
        self.scheduler.stop();
    }
}
