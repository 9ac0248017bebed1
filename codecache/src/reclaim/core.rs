//! When cycles run, and who runs them.

use super::background::Demand;
use super::cycle::{Cycle, CycleState, Limits, Run, Slice};
use crate::body::BodyId;
use crate::deferred_panic::{DeferredPanic, tell_pause};
use crate::error::Error;
use crate::ledger::Ledger;
use crate::space::Extent;
use crate::store::Store;
use stackwalk::internal::DirtyStacks;
use stackwalk::internal::undisturbed;
use stackwalk::sync::{Mutex, MutexGuard};
use stackwalk::{Carrier, Pause, PauseKind};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// How long a cycle that is only due waits for the carriers: about what one on its core takes to answer.
const BRIEF_WAIT: Duration = Duration::from_micros(200);

/// What a region asks for: `size` is its length with the trap bytes.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub(crate) len: usize,
    pub(crate) size: usize,
    pub(crate) align: usize,
}

/// What a full cache does.
pub(crate) type MakeRoom = fn(&Core, Request) -> Result<Extent, Error>;

/// A store, and the cycles that free it: what a cache and all its handles share.
pub(crate) struct Core {
    /// Taken before the ledger, and only by a thread that counts as blocked. Dropped before the store,
    /// whose observers may start a walk.
    pub(crate) cycles: Mutex<CycleState>,
    /// Held while waiting for `cycles`, so that a thread which runs them back to back lets others in.
    pub(crate) next_in_line: Mutex<()>,
    pub(crate) demand: Demand,
    /// Whether `reserve` may have a cycle to begin or go on with. Relaxed: it is only a hint.
    may_be_due: AtomicBool,
    pub(crate) store: Store,
}

impl Core {
    pub(crate) fn new(store: Store) -> Self {
        Self {
            cycles: Mutex::new(CycleState::new(DirtyStacks::new(&store.registry))),
            next_in_line: Mutex::new(()),
            demand: Demand::default(),
            may_be_due: AtomicBool::new(false),
            store,
        }
    }

    fn lock_cycles(&self) -> MutexGuard<'_, CycleState> {
        let _next = self.next_in_line.lock();
        self.cycles.lock()
    }

    /// Runs `work`, which is to begin a cycle. One that is open took its candidates before this call, and so cannot
    /// stand for it.
    #[inline]
    pub(crate) fn with_no_cycle_open<T>(
        &self,
        work: impl FnOnce(&mut Run<'_>, &mut CycleState) -> Result<T, Error>,
    ) -> Result<T, Error> {
        Run::with(&self.store, |run| {
            if self.store.called_back.has_caller() {
                return Err(stackwalk::Error::NestedWalk.into());
            }
            let mut state = self.lock_cycles();
            run.is_awaited = true;
            run.finish(&mut state)?;
            work(run, &mut state)
        })
    }

    #[inline]
    pub(crate) fn reclaim(&self) -> Result<Cycle, Error> {
        self.with_no_cycle_open(|run, state| run.advance_to_the_end(state))
    }

    /// As `reclaim`, for which nobody waits.
    pub(super) fn reclaim_at_leisure(&self) -> Result<Cycle, Error> {
        self.with_no_cycle_open(|run, state| {
            run.is_awaited = false;
            run.advance_to_the_end(state)
        })
    }

    pub(crate) fn advance(self: &Arc<Self>, until: Option<Instant>) -> Result<Slice, Error> {
        self.slice(|_| Some(Limits { waiting: until, working: until }))
    }

    /// Works on a cycle within the limits that `choose` gives, unless it gives none.
    fn slice(
        self: &Arc<Self>,
        choose: impl FnOnce(&CycleState) -> Option<Limits>,
    ) -> Result<Slice, Error> {
        Run::with(&self.store, |run| {
            let Some(mut state) = self.cycles.try_lock() else { return Ok(Slice::Unfinished) };
            let Some(limits) = choose(&state) else { return Ok(Slice::Finished(Cycle::default())) };
            let slice = run.advance(&mut state, limits)?;
            if let Some(walk) = state.walk() {
                let core = Arc::downgrade(self);
                walk.when_awaited(move |until| {
                    core.upgrade().is_some_and(|core| core.finish_walk(until))
                });
            }
            Ok(slice)
        })
    }

    /// Marks for another walk that is waiting. The sweep is left to the next slice: it runs destructors,
    /// and the caller may hold another cache's lock.
    fn finish_walk(&self, until: Option<Instant>) -> bool {
        let finish = |run: &mut Run<'_>| {
            self.cycles.try_lock().map_or(Ok(false), |mut it| run.finish_walk(&mut it, until))
        };
        Run::with(&self.store, finish).unwrap_or(false)
    }

    /// Runs `work`, counted as blocked, once any cycle under way has ended or is telling of a free.
    #[inline]
    pub(crate) fn between_cycles<T>(
        &self,
        work: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        Run::with(&self.store, |run| {
            let mut state = (!self.store.called_back.has_caller()).then(|| self.lock_cycles());
            state.iter_mut().try_for_each(|state| run.finish(state))?;
            work()
        })
    }

    /// Runs `work`, counted as blocked, while no cycle can go on. It may tell the observers of something.
    #[inline]
    pub(crate) fn with_no_sweep<T>(
        &self,
        work: impl FnOnce(&mut DeferredPanic) -> T,
    ) -> Result<T, Error> {
        Run::with(&self.store, |run| {
            let _cycles = (!self.store.called_back.has_caller()).then(|| self.lock_cycles());
            Ok(run.telling(work))
        })
    }

    /// Makes a change to the ledger that may retire bodies, and so make a cycle due.
    #[inline]
    pub(crate) fn retiring<R>(&self, change: impl FnOnce(&mut Ledger) -> R) -> R {
        let (result, is_due) = self.store.change(|ledger| (change(ledger), self.is_due(ledger)));
        if is_due {
            self.request_cycle();
        }
        result
    }

    /// Of a background thread, or else of the next `reserve`.
    pub(super) fn request_cycle(&self) {
        if !self.demand.request() {
            self.may_be_due.store(true, Relaxed);
        }
    }

    fn is_over_threshold(&self, bytes: usize) -> bool {
        self.store.config.threshold.is_some_and(|threshold| bytes >= threshold.max(1))
    }

    /// Whether enough code waits to be worth another try, though no more is retired: a cycle has failed or been given
    /// up, or has found that code in use.
    pub(super) fn has_leftovers(&self, ledger: &Ledger) -> bool {
        self.is_over_threshold(ledger.counts.retired_bytes + ledger.counts.retired_outside_bytes)
    }

    fn is_due(&self, ledger: &Ledger) -> bool {
        let since = &ledger.counts.since_last_cycle;
        self.is_over_threshold(since.retired_bytes)
            || self.is_over_threshold(since.reserved_bytes) && self.has_leftovers(ledger)
            || since.is_cycle_wanted
    }

    /// Reserves a body, after whatever cycles that takes or that are due.
    #[inline]
    pub(crate) fn find_room(
        self: &Arc<Self>,
        request: Request,
        make_room: MakeRoom,
    ) -> Result<(BodyId, Extent), Error> {
        let store = &self.store;
        store.memory.ensure_not_forked()?;
        let at_once = (!self.may_be_due.load(Relaxed))
            .then(|| store.space.allocate(request.size, request.align));
        let extent = at_once
            .flatten()
            .map_or_else(|| undisturbed(|| self.wait_for_room(request, make_room)), Ok)?;
        let mut ledger = store.ledger.lock();
        let (body, is_due) = (ledger.add(extent), self.is_due(&ledger));
        drop(ledger);
        if is_due {
            self.request_cycle();
        }
        Ok((body, extent))
    }

    #[cold]
    fn wait_for_room(
        self: &Arc<Self>,
        request: Request,
        make_room: MakeRoom,
    ) -> Result<Extent, Error> {
        let (store, began) = (&self.store, Instant::now());
        self.work_if_due();
        let room = store
            .space
            .allocate(request.size, request.align)
            .map_or_else(|| make_room(self, request), Ok);
        if let Some(carrier) = Carrier::current().filter(|it| it.is_running_in(&store.registry)) {
            tell_pause(
                &store.config.observers,
                Pause::since(began, carrier.id(), PauseKind::Space),
            );
        }
        room
    }

    pub(crate) fn work_if_due(self: &Arc<Self>) {
        if self.may_be_due.load(Relaxed) && self.may_be_due.swap(false, Relaxed) {
            self.work_on_due_cycle(Instant::now());
        }
    }

    /// Does all of it that needs no wait. An error has been counted, and its caller wants only room.
    fn work_on_due_cycle(self: &Arc<Self>, now: Instant) {
        let slice = self.slice(|state| {
            let is_due = || self.is_due(&self.store.ledger.lock()) && !self.demand.request();
            let waiting =
                if state.is_open() { Some(now) } else { is_due().then(|| now + BRIEF_WAIT) };
            waiting.map(|_| Limits { waiting, working: None })
        });
        match slice {
            Ok(Slice::Unfinished) => self.may_be_due.store(true, Relaxed),
            // The next may have become due meanwhile.
            _ => self.retiring(|_| ()),
        }
    }
}

impl fmt::Debug for Core {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CodeCache").field("config", &self.store.config).finish_non_exhaustive()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::{CodeCache, Config};

    fn cache() -> CodeCache {
        let config = Config { threshold: Some(100), interrupts: None, ..Config::default() };
        CodeCache::new(config).unwrap()
    }

    #[test]
    fn retired_code_and_foreign_ranges_count_together_as_leftovers() {
        let core = &cache().core;
        let mut ledger = core.store.ledger.lock();
        ledger.counts.retired_bytes = 60;
        assert!(!core.has_leftovers(&ledger));
        ledger.counts.retired_outside_bytes = 60;
        assert!(core.has_leftovers(&ledger));
    }

    #[test]
    fn stale_hint_starts_no_cycle() {
        let cache = cache();
        cache.core.may_be_due.store(true, Relaxed);
        cache.core.work_if_due();
        assert_eq!(cache.stats().cycles, 0);
    }

    #[test]
    fn due_cycle_that_a_carrier_holds_up_is_taken_up_again() {
        let cache = cache();
        cache.core.retiring(|ledger| ledger.counts.since_last_cycle.is_cycle_wanted = true);
        cache
            .attach(|_| std::thread::scope(|scope| _ = scope.spawn(|| cache.core.work_if_due())))
            .unwrap();
        cache.core.work_if_due();
        assert_eq!(cache.stats().cycles, 1);
    }
}
