//! A cycle of either reclaimer, whole or in slices.
//!
//! 1. The bodies retired so far become candidates, sites are relinked, the features mark, and then the walk is announced.
//! 2. Every carrier answers, or stops.
//! 3. The walk marks: the dirty stacks, or with the world stopped all of them.
//! 4. The sweep frees the candidates that nothing reaches.

use super::marker::{Marker, Marking};
use super::summaries::Summaries;
use crate::checking;
use crate::config::Reclaimer;
use crate::deferred_panic::DeferredPanic;
use crate::error::Error;
use crate::ledger::{Attachment, CycleNumber, Dead};
use crate::observer::{Phase, PhaseKind};
use crate::store::Store;
use stackwalk::internal::Unattached;
use stackwalk::internal::undisturbed;
use stackwalk::internal::{DirtyStacks, Progress, Visitor, Walk, refuses_walks, refusing_walks};
use stackwalk::sync::{Mutex, scaled};
use stackwalk::{WalkOptions, blocking, plant};
use std::time::{Duration, Instant};

/// How many steps of its sweep a slice takes between two looks at the clock.
const SWEEP_STEPS: usize = scaled(32, 2);

/// A stop cannot be left for later. So one that is only due gets this long, and then fails.
const BRIEF_STOP: Duration = Duration::from_millis(20);

/// What one cycle did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cycle {
    /// How many bodies it freed.
    pub freed: usize,
    /// How many stacks it walked.
    pub stacks_walked: usize,
}

/// How far [`CodeCache::advance`](crate::CodeCache::advance) took a cycle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Slice {
    /// The cycle has ended. The next call begins another.
    Finished(Cycle),
    /// There is more to do.
    Unfinished,
}

/// Until when a call may wait for carriers and other walks, and until when it may mark and sweep.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) waiting: Option<Instant>,
    pub(super) working: Option<Instant>,
}

impl Limits {
    pub(super) const NONE: Self = Self { waiting: None, working: None };

    /// Whether these are the limits of a cycle that has come due in a `reserve`.
    fn is_only_due(self) -> bool {
        self.waiting.is_some() && self.working.is_none()
    }
}

/// What only the thread at work on a cycle may touch.
pub(crate) struct CycleState {
    dirty_stacks: DirtyStacks,
    /// Locked so that a walk's helpers can share them.
    summaries: Mutex<Summaries>,
    open: Option<OpenCycle>,
}

impl CycleState {
    pub(super) fn new(dirty_stacks: DirtyStacks) -> Self {
        Self { dirty_stacks, summaries: Mutex::default(), open: None }
    }

    pub(super) fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// Gives up a cycle that is marking. What it has cleaned has its summaries, so nothing is lost.
    pub(crate) fn close_walk(&mut self) {
        self.open.take_if(|cycle| cycle.walk().is_some());
    }

    /// That of a cycle which slices have left marking.
    pub(super) fn walk(&mut self) -> Option<&mut Walk> {
        self.open.as_mut()?.walk()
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
    AwaitingItsTurn,
    Handshaking(Walk),
    Marking(Walk),
    StoppingTheWorld,
    /// Every stack has been accounted for.
    Marked,
    Sweeping,
    Done,
}

/// One call's work on cycles, and what it must put off until it holds no lock.
pub(crate) struct Run<'a> {
    store: &'a Store,
    attachments: Vec<Attachment>,
    panic: DeferredPanic,
    may_interrupt: bool,
    /// Whether somebody is held up until the cycle ends.
    pub(super) is_awaited: bool,
}

impl<'a> Run<'a> {
    /// Runs `work` counted as blocked: before it waits for a lock (rule 7), and before any frame of ours
    /// holds the address of a candidate (rule 13).
    #[inline]
    pub(super) fn with<T>(
        store: &'a Store,
        work: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        Unattached::leaving_out(|| Self::while_blocked(store, work))
    }

    #[inline]
    fn while_blocked<T>(
        store: &'a Store,
        work: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        store.memory.ensure_not_forked()?;
        if refuses_walks(&store.registry) {
            return Err(stackwalk::Error::NestedWalk.into());
        }
        undisturbed(|| {
            let (result, Self { attachments, mut panic, .. }) = blocking(|| {
                let (attachments, panic) = Default::default();
                let mut run =
                    Self { store, attachments, panic, may_interrupt: true, is_awaited: false };
                (work(&mut run), run)
            });
            attachments.into_iter().for_each(|attachment| panic.shield(|| drop(attachment)));
            panic.resume();
            result
        })
    }

    /// Goes on with the open cycle, or else with a new one.
    pub(super) fn advance(
        &mut self,
        state: &mut CycleState,
        limits: Limits,
    ) -> Result<Slice, Error> {
        if self.store.config.reclaimer == Reclaimer::Off {
            return Ok(Slice::Finished(Cycle::default()));
        }
        let mut began = Instant::now();
        let mut cycle = state.open.take().map_or_else(|| self.begin(true), Ok)?;
        loop {
            let progress = self.step(&mut cycle, state, limits, &mut began)?;
            if matches!(cycle.stage, Stage::Done) {
                return Ok(Slice::Finished(cycle.tally));
            }
            if progress == Progress::Paused {
                state.open = Some(cycle);
                return Ok(Slice::Unfinished);
            }
        }
    }

    pub(super) fn advance_to_the_end(&mut self, state: &mut CycleState) -> Result<Cycle, Error> {
        match self.advance(state, Limits::NONE)? {
            Slice::Finished(cycle) => Ok(cycle),
            Slice::Unfinished => unreachable!("a slice with no time limit ends its cycle"),
        }
    }

    /// Ends the open cycle, if there is one.
    pub(super) fn finish(&mut self, state: &mut CycleState) -> Result<(), Error> {
        state.is_open().then(|| self.advance_to_the_end(state)).transpose().map(drop)
    }

    /// Takes the open cycle towards its sweep, and says whether that has ended its walk.
    pub(super) fn finish_walk(
        &mut self,
        state: &mut CycleState,
        until: Option<Instant>,
    ) -> Result<bool, Error> {
        let Some(mut cycle) = state.open.take_if(|cycle| cycle.walk().is_some()) else {
            return Ok(false);
        };
        let (limits, mut began) = (Limits { waiting: until, working: until }, Instant::now());
        while cycle.walk().is_some()
            && self.step(&mut cycle, state, limits, &mut began)? == Progress::Finished
        {}
        Ok(state.open.insert(cycle).walk().is_none())
    }

    /// Marks as a new cycle does, but waits for each carrier to reach a safepoint, and leaves the sweep to the next.
    pub(crate) fn mark_precisely(&mut self, state: &mut CycleState) -> Result<(), Error> {
        let (mut cycle, mut began) = (self.begin(false)?, Instant::now());
        self.may_interrupt = false;
        while !matches!(cycle.stage, Stage::Marked) {
            let _finished = self.step(&mut cycle, state, Limits::NONE, &mut began)?;
        }
        Ok(())
    }

    /// Runs a whole cycle, for which `walk` shows the stacks to the marker: the dirty ones, or all if the world is to be
    /// stopped. That also gives when the last carrier answered.
    pub(crate) fn reclaim_by<R>(
        &mut self,
        state: &mut CycleState,
        walk: impl FnOnce(&mut DirtyStacks, WalkOptions, &mut Marker<'_>) -> Result<(R, Instant), Error>,
    ) -> Result<(R, Cycle), Error> {
        let (store, mut began, mut cycle) = (self.store, Instant::now(), self.begin(true)?);
        let is_concurrent = store.config.reclaimer == Reclaimer::Concurrent;
        let options = self.walk_options();
        let marking = Marking::new(store, is_concurrent.then_some(&state.summaries));
        let walked = walk(&mut state.dirty_stacks, options, &mut marking.marker());
        let (result, answered) = walked.inspect_err(|_| count_failure(store))?;
        cycle.tally.stacks_walked = marking.stacks_walked();
        self.end_marking(&mut cycle);
        self.end_phase(cycle.number, PhaseKind::Handshake, &mut began, answered);
        self.end_phase(cycle.number, PhaseKind::Mark, &mut began, Instant::now());
        state.open = Some(cycle);
        Ok((result, self.advance_to_the_end(state)?))
    }

    /// Runs `work`, which may tell the observers of something. They then cannot start a cycle.
    pub(super) fn telling<T>(&mut self, work: impl FnOnce(&mut DeferredPanic) -> T) -> T {
        self.store.called_back.with_caller(|| work(&mut self.panic))
    }

    fn begin(&self, will_sweep: bool) -> Result<OpenCycle, Error> {
        // The lock orders every retirement that makes a candidate before the announcement.
        let (store, number) = (self.store, self.store.ledger.lock().begin_cycle(will_sweep));
        store.relink().inspect_err(|_| count_failure(store))?;
        store.features.used().for_each(|feature| feature.marking_begins(store));
        let stage = match store.config.reclaimer {
            Reclaimer::StopTheWorld => Stage::StoppingTheWorld,
            _ => Stage::AwaitingItsTurn,
        };
        Ok(OpenCycle { number, stage, tally: Cycle::default() })
    }

    fn end_marking(&self, cycle: &mut OpenCycle) {
        self.store.features.used().for_each(|feature| feature.marking_ends(self.store));
        self.store.ledger.lock().keep_for_unseen_calls();
        cycle.stage = Stage::Marked;
    }

    fn walk_options(&self) -> WalkOptions {
        let mut options = checking::walk_options(self.store);
        options.report_pauses = !self.store.config.observers.is_empty();
        options.interrupts = options.interrupts.filter(|_| self.may_interrupt);
        options.make_way_after = self.store.config.make_way_after.filter(|_| self.is_awaited);
        options
    }

    /// Works on the present stage until it ends or the time is up.
    fn step(
        &mut self,
        cycle: &mut OpenCycle,
        CycleState { dirty_stacks, summaries, .. }: &mut CycleState,
        limits @ Limits { waiting, working }: Limits,
        began: &mut Instant,
    ) -> Result<Progress, Error> {
        let store = self.store;
        // An error drops the walk. No stack has been cleaned yet, so nothing is lost (rule 6).
        let failed = |_: &_| count_failure(store);
        let (kind, progress) = match &mut cycle.stage {
            Stage::AwaitingItsTurn => {
                let walk = dirty_stacks.begin(&self.walk_options(), waiting).inspect_err(failed)?;
                let Some(walk) = walk else { return Ok(Progress::Paused) };
                cycle.stage = Stage::Handshaking(walk);
                return Ok(Progress::Finished);
            }
            Stage::Handshaking(walk) => (
                PhaseKind::Handshake,
                walk.await_handshakes_within(waiting, working).inspect_err(failed)?,
            ),
            Stage::Marking(walk) => {
                let marking = Marking::new(store, Some(summaries));
                let progress = match working {
                    Some(_) => walk.walk_all_stack_frames(working, &mut marking.marker())?,
                    None => walk
                        .finish_with_helpers(|| marking.marker())
                        .map(|()| Progress::Finished)?,
                };
                cycle.tally.stacks_walked += marking.stacks_walked();
                (PhaseKind::Mark, progress)
            }
            Stage::StoppingTheWorld => {
                let (mut options, marking) = (self.walk_options(), Marking::new(store, None));
                if limits.is_only_due() {
                    options.deadline = options.deadline.min(BRIEF_STOP);
                }
                let stopped = store.registry.stop_the_world(&options, |world| {
                    let (stopped, mut marker) = (Instant::now(), marking.marker());
                    world.walk_all_stack_frames(|stack, frames| marker.stack(stack, frames));
                    stopped
                });
                let stopped = stopped.inspect_err(failed)?;
                // Told only now: an observer may want a lock that a stopped carrier holds.
                self.end_phase(cycle.number, PhaseKind::Handshake, began, stopped);
                cycle.tally.stacks_walked += marking.stacks_walked();
                (PhaseKind::Mark, Progress::Finished)
            }
            Stage::Marked => {
                store.ledger.lock().begin_sweep();
                cycle.stage = Stage::Sweeping;
                return Ok(Progress::Finished);
            }
            Stage::Sweeping => (PhaseKind::Sweep, self.sweep(limits, &mut cycle.tally)),
            Stage::Done => return Ok(Progress::Finished),
        };
        if progress == Progress::Finished {
            plant!(TakeCandidatesLate => if kind == PhaseKind::Handshake { cycle.number = store.ledger.lock().begin_cycle(true); });
            match std::mem::replace(&mut cycle.stage, Stage::Done) {
                Stage::Handshaking(walk) => cycle.stage = Stage::Marking(walk),
                marked @ (Stage::Marking(_) | Stage::StoppingTheWorld) => {
                    drop(marked);
                    self.end_marking(cycle);
                }
                _ => {
                    let (summaries, mut counters) = (summaries.lock().len(), store.counters.lock());
                    counters.cycles += 1;
                    counters.stacks_walked += cycle.tally.stacks_walked as u64;
                    counters.summarised_stacks = summaries;
                }
            }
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
        let observers = &self.store.config.observers;
        if !observers.is_empty() {
            let stats = self.store.stats();
            let phase =
                Phase { cycle: cycle.0, kind, began: *began, duration: end - *began, stats };
            // The cycle's walk may still be open.
            let tell = || self.panic.tell(observers, |observer| observer.phase(&phase));
            refusing_walks(&self.store.registry, tell);
        }
        *began = end;
    }

    fn sweep(&mut self, limits: Limits, tally: &mut Cycle) -> Progress {
        let until = limits.working;
        loop {
            let steps = until.map_or(usize::MAX, |_| SWEEP_STEPS);
            let was_stored = |slot| self.store.index.take_stored(slot);
            let (dead, has_ended) = self.store.change(|ledger| ledger.sweep(steps, &was_stored));
            if !dead.is_empty() {
                tally.freed += self.free(&dead, limits);
            }
            if has_ended {
                return Progress::Finished;
            } else if until.is_some_and(|until| Instant::now() >= until) {
                return Progress::Paused;
            }
        }
    }

    /// Gives how many of `dead`, just condemned, had been published.
    fn free(&mut self, dead: &[Dead], limits: Limits) -> usize {
        let observers = &self.store.config.observers;
        if !observers.is_empty() {
            // SAFETY: they are condemned, so nobody but this function will touch them.
            let bodies = unsafe { self.store.observed(dead.iter().map(|it| it.id.slot)) };
            self.telling(|panic| panic.tell(observers, |it| it.freeing(&bodies)));
        }
        // SAFETY: `sweep` has condemned them.
        unsafe { self.store.free(dead, &mut self.attachments, limits.is_only_due()) }
    }
}

fn count_failure(store: &Store) {
    store.counters.lock().failed_cycles += 1;
}
