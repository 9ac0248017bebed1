//! What a run did.

use std::fmt;
use std::time::Duration;

use codecache::{Backing, Coherence};

use super::Pauses;
use crate::runtime::Machine;

/// The counters of a [`Vm`](crate::Vm). It displays as a summary, and serialises with these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Tasks started by `spawn`.
    pub tasks_spawned: u64,
    /// How often a task was copied back to the stack that it shares with others.
    pub stack_copies: u64,
    /// How often one was queued until another had left that stack.
    pub stack_waits: u64,
    /// Bodies put in the cache.
    pub bodies_compiled: u64,
    /// Bodies that stopped being their function's current one.
    pub bodies_retired: u64,
    /// Of those, the ones retired to make room.
    pub bodies_evicted: u64,
    /// Bodies whose frames were sent to the interpreter.
    pub bodies_invalidated: u64,
    /// Bodies whose memory was reclaimed.
    pub bodies_freed: u64,
    /// Cycles that ran to their end.
    pub cycles: u64,
    /// Cycles that could not reach a carrier, and so freed nothing.
    pub cycles_failed: u64,
    /// Stacks that cycles walked.
    pub stacks_walked: u64,
    /// The most bytes of code held at once.
    pub code_bytes_peak: u64,
    /// Stretches in which reclamation kept a carrier from guest code.
    pub pauses: u64,
    /// The 99th percentile of their lengths, rounded up by at most one part in 32.
    pub pause_p99_ns: u64,
    /// The longest of them.
    pub pause_max_ns: u64,
    /// What the code lies in. Only displayed: every serialised value is a number.
    #[serde(skip)]
    pub backing: Backing,
    /// How new code reaches every core. Only displayed.
    #[serde(skip)]
    pub coherence: Coherence,
}

impl Stats {
    pub(crate) fn gather(machine: &Machine, pauses: &Pauses) -> Self {
        let cache = machine.code.cache.stats();
        let (pauses, pause_p99_ns, pause_max_ns) = pauses.count_p99_max();
        let sharing = machine.tasks.scheduler.sharing();
        Self {
            tasks_spawned: machine.tasks.scheduler.tasks_spawned(),
            stack_copies: sharing.copies,
            stack_waits: sharing.waits,
            bodies_compiled: cache.installed,
            bodies_retired: cache.retired,
            bodies_evicted: cache.evicted,
            bodies_invalidated: cache.invalidated,
            bodies_freed: cache.freed,
            cycles: cache.cycles,
            cycles_failed: cache.failed_cycles,
            stacks_walked: cache.stacks_walked,
            code_bytes_peak: cache.peak_bytes as u64,
            pauses,
            pause_p99_ns,
            pause_max_ns,
            backing: cache.backing,
            coherence: cache.coherence,
        }
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { bodies_compiled, bodies_retired, bodies_freed, bodies_evicted, .. } = self;
        let Self { tasks_spawned, cycles, cycles_failed, stacks_walked, pauses, .. } = self;
        let [p99, max] = [self.pause_p99_ns, self.pause_max_ns].map(Duration::from_nanos);
        writeln!(f, "tasks   {tasks_spawned} spawned")?;
        writeln!(f, "stacks  {} copied back, {} waited for", self.stack_copies, self.stack_waits)?;
        writeln!(
            f,
            "bodies  {bodies_compiled} compiled, {bodies_retired} retired, {bodies_freed} freed, \
             {bodies_evicted} evicted, {} invalidated",
            self.bodies_invalidated
        )?;
        writeln!(f, "code    {} bytes at the peak", self.code_bytes_peak)?;
        writeln!(f, "memory  {}, kept coherent by {}", self.backing, self.coherence)?;
        writeln!(f, "cycles  {cycles} run, {cycles_failed} failed, {stacks_walked} stacks walked")?;
        write!(f, "pauses  {pauses}, p99 {p99:.1?}, longest {max:.1?}")
    }
}
