//! A cycle of either reclaimer, whole or in slices.
//!
//! 1. The bodies retired so far become candidates, and then the walk is announced.
//! 2. Every carrier answers, or stops.
//! 3. The walk marks: the dirty stacks, or with the world stopped all of them.
//! 4. The sweep frees the candidates that nothing reaches.

use super::marker::Marker;
use super::summaries::Summaries;
use crate::cache::{CodeCache, Shared};
use crate::config::Reclaimer;
use crate::error::Error;
use crate::held_panic::HeldPanic;
use crate::observer::{Phase, PhaseKind};
use crate::table::{Attachment, BodyId, CycleNumber};
use stackwalk::{DirtyStacks, Progress, Visitor, Walk, blocking, plant};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How many suspects a slice sweeps between two looks at the clock.
const SUSPECTS_PER_STEP: usize = if cfg!(loom) { 1 } else { 32 };

/// What one cycle did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cycle {
    /// How many bodies it freed.
    pub freed: usize,
    /// How many stacks it walked.
    pub stacks_walked: usize,
}

/// How far [`CodeCache::advance`] took a cycle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Slice {
    /// The cycle has ended. The next call begins another.
    Finished(Cycle),
    /// There is more to do.
    Unfinished,
}

impl CodeCache {
    /// Runs a whole cycle that begins after this call, while the calling thread counts as blocked.
    ///
    /// A body retired before the call is gone when it returns, unless during the cycle it had a
    /// frame, a pin or a surviving caller, or a conservative walk took a stale word for a frame.
    ///
    /// # Errors
    /// If a carrier cannot be reached by the [deadline](crate::Config::deadline), the error names it
    /// and nothing is freed. Called from inside a cycle or a walk, it gives
    /// [`NestedWalk`](stackwalk::Error::NestedWalk).
    #[inline]
    pub fn reclaim(&self) -> Result<Cycle, Error> {
        self.shared.run_cycles(|run| {
            if self.shared.freeing.has_caller() {
                return Err(stackwalk::Error::NestedWalk.into());
            }
            let mut state = self.shared.cycles.lock();
            if state.open.is_some() {
                // It took its candidates before this call, so it cannot stand for ours.
                let _earlier = run.advance(&mut state, None)?;
            }
            match run.advance(&mut state, None)? {
                Slice::Finished(cycle) => Ok(cycle),
                Slice::Unfinished => unreachable!("a slice with no time limit ends its cycle"),
            }
        })
    }

    /// Works on a cycle for about `budget`, beginning one if none is under way. Carriers mount and
    /// unmount meanwhile, and any thread may take the next slice, which goes on where this one ends.
    ///
    /// A slice can overrun by one step: announcing the cycle, walking one stack, or freeing a few
    /// bodies. [`Reclaimer::StopTheWorld`] marks in one step. If another thread is at work on a
    /// cycle, this returns at once.
    ///
    /// A cycle may be left unfinished. Another walk of the [`registry`](Self::registry) then does the
    /// rest of its marking first.
    pub fn advance(&self, budget: Duration) -> Result<Slice, Error> {
        let until = Instant::now().checked_add(budget);
        self.shared.run_cycles(|run| match self.shared.cycles.try_lock() {
            Some(mut state) => {
                let slice = run.advance(&mut state, until)?;
                if let Some(walk) = state.open.as_mut().and_then(OpenCycle::walk) {
                    let cache = Arc::downgrade(&self.shared);
                    walk.when_awaited(move || cache.upgrade().is_some_and(|it| it.finish_walk()));
                }
                Ok(slice)
            }
            None => Ok(Slice::Unfinished),
        })
    }
}

/// What only the thread at work on a cycle may touch.
pub(crate) struct CycleState {
    dirty_stacks: DirtyStacks,
    summaries: Summaries,
    open: Option<OpenCycle>,
}

impl CycleState {
    pub(crate) fn new(dirty_stacks: DirtyStacks) -> Self {
        Self { dirty_stacks, summaries: Summaries::default(), open: None }
    }

    pub(crate) fn abandon(&mut self) {
        self.open = None;
    }
}

struct OpenCycle {
    number: CycleNumber,
    stage: Stage,
    tally: Cycle,
}

impl OpenCycle {
    fn walk(&mut self) -> Option<&mut Walk> {
        match &mut self.stage {
            Stage::Handshaking(walk) | Stage::Marking(walk) => Some(walk),
            _ => None,
        }
    }
}

enum Stage {
    Handshaking(Walk),
    Marking(Walk),
    StoppingTheWorld,
    Sweeping(Vec<BodyId>),
    Done,
}

/// One call's work on cycles, and what it must put off until it holds no lock.
struct Run<'a> {
    cache: &'a Shared,
    attachments: Vec<Attachment>,
    panic: HeldPanic,
}

impl Shared {
    /// Marks to the end, for another walk that is waiting. The sweep is left to the next slice: it runs
    /// destructors, and the caller may hold another cache's lock.
    fn finish_walk(&self) -> bool {
        let finish = |run: &mut Run<'_>| {
            let Some(mut state) = self.cycles.try_lock() else { return Ok(false) };
            let Some(mut cycle) = state.open.take() else { return Ok(false) };
            let mut began = Instant::now();
            while cycle.walk().is_some() {
                let _finished = run.step(&mut cycle, &mut state.summaries, None, &mut began)?;
            }
            state.open = Some(cycle);
            Ok(true)
        };
        self.run_cycles(finish).unwrap_or(false)
    }

    /// Runs `walk`, counted as blocked, while no cycle has a walk open. One that slices have left
    /// unfinished would hold it up, and the caller may be the only one to take them.
    #[inline]
    pub(crate) fn between_cycles<T>(
        &self,
        walk: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.run_cycles(|run| {
            if self.freeing.has_caller() {
                return walk();
            }
            let mut state = self.cycles.lock();
            if state.open.is_some() {
                let _finished = run.advance(&mut state, None)?;
            }
            walk()
        })
    }

    #[inline]
    fn run_cycles<T>(
        &self,
        work: impl FnOnce(&mut Run<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.memory.ensure_not_forked()?;
        if self.registry.refuses_walks() {
            return Err(stackwalk::Error::NestedWalk.into());
        }
        // Blocked before waiting for the lock (rule 7), and before any frame of ours holds the
        // address of a candidate (rule 13).
        let (result, run) = blocking(|| {
            let mut run = Run { cache: self, attachments: Vec::new(), panic: HeldPanic::default() };
            (work(&mut run), run)
        });
        let Run { attachments, mut panic, .. } = run;
        for attachment in attachments {
            panic.shield(|| drop(attachment));
        }
        panic.resume();
        result
    }
}

impl Run<'_> {
    fn advance(&mut self, state: &mut CycleState, until: Option<Instant>) -> Result<Slice, Error> {
        if self.cache.config.reclaimer == Reclaimer::Off {
            return Ok(Slice::Finished(Cycle::default()));
        }
        let mut began = Instant::now();
        let mut cycle =
            state.open.take().map_or_else(|| self.begin(&mut state.dirty_stacks), Ok)?;
        loop {
            let progress = self.step(&mut cycle, &mut state.summaries, until, &mut began)?;
            if matches!(cycle.stage, Stage::Done) {
                return Ok(Slice::Finished(cycle.tally));
            }
            if progress == Progress::Paused {
                state.open = Some(cycle);
                return Ok(Slice::Unfinished);
            }
        }
    }

    fn begin(&self, dirty_stacks: &mut DirtyStacks) -> Result<OpenCycle, Error> {
        // The lock orders every retirement that makes a candidate before the announcement.
        let number = {
            let mut ledger = self.cache.ledger.lock();
            ledger.cycle.0 += 1;
            ledger.newly_retired = 0;
            ledger.cycle
        };
        let stage = match self.cache.config.reclaimer {
            Reclaimer::StopTheWorld => Stage::StoppingTheWorld,
            _ => Stage::Handshaking(dirty_stacks.begin_walk(&self.cache.cycle_walk_options())?),
        };
        Ok(OpenCycle { number, stage, tally: Cycle::default() })
    }

    /// Works on the present stage until it ends or the time is up.
    fn step(
        &mut self,
        cycle: &mut OpenCycle,
        summaries: &mut Summaries,
        until: Option<Instant>,
        began: &mut Instant,
    ) -> Result<Progress, Error> {
        let cache = self.cache;
        // An error drops the walk. No stack has been cleaned yet, so nothing is lost (rule 6).
        let failed = |_: &_| cache.ledger.lock().stats.failed_cycles += 1;
        let (kind, progress) = match &mut cycle.stage {
            Stage::Handshaking(walk) => {
                (PhaseKind::Handshake, walk.await_handshakes(until).inspect_err(failed)?)
            }
            Stage::Marking(walk) => {
                let mut marker = Marker::new(cache, Some(summaries));
                let progress = walk.walk_all_stack_frames(until, &mut marker)?;
                cycle.tally.stacks_walked += marker.stacks_walked;
                (PhaseKind::Mark, progress)
            }
            Stage::StoppingTheWorld => {
                let mut marker = Marker::new(cache, None);
                let stopped = cache.registry.stop_the_world(&cache.cycle_walk_options(), |world| {
                    let stopped = Instant::now();
                    world.walk_all_stack_frames(|stack, frames| marker.stack(stack, frames));
                    stopped
                });
                let stopped = stopped.inspect_err(failed)?;
                // Told only now: an observer may want a lock that a stopped carrier holds.
                self.end_phase(cycle.number, PhaseKind::Handshake, began, stopped);
                cycle.tally.stacks_walked += marker.stacks_walked;
                (PhaseKind::Mark, Progress::Finished)
            }
            Stage::Sweeping(suspects) => {
                (PhaseKind::Sweep, self.sweep(suspects, until, &mut cycle.tally))
            }
            Stage::Done => return Ok(Progress::Finished),
        };
        if progress == Progress::Finished {
            plant!(TakeCandidatesLate => if kind == PhaseKind::Handshake { cache.ledger.lock().cycle.0 += 1 });
            cycle.stage = match std::mem::replace(&mut cycle.stage, Stage::Done) {
                Stage::Handshaking(walk) => Stage::Marking(walk),
                Stage::Marking(_) | Stage::StoppingTheWorld => {
                    Stage::Sweeping(std::mem::take(&mut cache.ledger.lock().suspects))
                }
                Stage::Sweeping(_) | Stage::Done => {
                    let stats = &mut cache.ledger.lock().stats;
                    stats.cycles += 1;
                    stats.stacks_walked += cycle.tally.stacks_walked as u64;
                    stats.summarised_stacks = summaries.len();
                    Stage::Done
                }
            };
        }
        self.end_phase(cycle.number, kind, began, Instant::now());
        Ok(progress)
    }

    fn end_phase(
        &mut self,
        cycle: CycleNumber,
        kind: PhaseKind,
        began: &mut Instant,
        end: Instant,
    ) {
        let observers = &self.cache.config.observers;
        if !observers.is_empty() {
            let stats = self.cache.ledger.lock().stats();
            let phase =
                Phase { cycle: cycle.0, kind, began: *began, duration: end - *began, stats };
            // The cycle's walk may still be open.
            let tell = || self.panic.tell(observers, |observer| observer.phase(&phase));
            self.cache.registry.refusing_walks(tell);
        }
        *began = end;
    }

    fn sweep(
        &mut self,
        suspects: &mut Vec<BodyId>,
        until: Option<Instant>,
        tally: &mut Cycle,
    ) -> Progress {
        while !suspects.is_empty() {
            let rest = until.map_or(0, |_| suspects.len().saturating_sub(SUSPECTS_PER_STEP));
            let dead = self.cache.ledger.lock().condemn(&suspects[rest..]);
            suspects.truncate(rest);
            if !dead.is_empty() {
                tally.freed += self.free(&dead);
            }
            if rest > 0 && until.is_some_and(|until| Instant::now() >= until) {
                return Progress::Paused;
            }
        }
        Progress::Finished
    }

    /// Tells the observers, unindexes, fills with traps and only then reuses. Gives how many of
    /// `dead` had been published.
    fn free(&mut self, dead: &[BodyId]) -> usize {
        let Shared { config, freeing, index, ledger, memory, .. } = self.cache;
        if !config.observers.is_empty() {
            // SAFETY: they are condemned, so nobody but this function will touch them.
            let bodies = unsafe { self.cache.observed(dead) };
            freeing.with_caller(|| self.panic.tell(&config.observers, |it| it.freeing(&bodies)));
        }
        index.remove(dead);

        let extents: Vec<_> = {
            let ledger = ledger.lock();
            dead.iter().map(|id| ledger[id.slot].extent).collect()
        };
        for extent in extents {
            // Traps only make a later bug loud. If they cannot be written, reuse is still safe.
            // SAFETY: nothing reaches the body, and its extent is not yet free for others.
            let _ = unsafe { memory.fill_with_traps(extent.range()) };
            memory.flush(extent);
        }

        let mut ledger = ledger.lock();
        let freed_before = ledger.stats.freed;
        for id in dead {
            self.attachments.append(&mut ledger.erase(id.slot));
        }
        ledger.release_empty_pages(memory);
        (ledger.stats.freed - freed_before) as usize
    }
}
