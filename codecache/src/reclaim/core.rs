//! When cycles run, and who runs them.

use super::background::Demand;
use super::cycle::{Cycle, CycleState, Run, Slice};
use crate::body::BodyId;
use crate::config::Reclaimer;
use crate::deferred_panic::tell_pause;
use crate::error::Error;
use crate::space::Extent;
use crate::store::Store;
use crate::table::Ledger;
use stackwalk::sync::{Mutex, ThreadSet};
use stackwalk::{Carrier, Pause, PauseKind};
use std::fmt;
use std::sync::Arc;
use std::time::Instant;

/// A store, and the cycles that free it: what a cache and all its handles share.
pub(crate) struct Core {
    /// Taken before the ledger, and only by a thread that counts as blocked. Dropped before the store,
    /// whose observers may start a walk.
    cycles: Mutex<CycleState>,
    /// The thread that holds `cycles`, while it tells the observers of a free.
    freeing: ThreadSet,
    pub(super) demand: Demand,
    pub(crate) store: Store,
}

impl Core {
    pub(crate) fn new(store: Store) -> Self {
        let dirty_stacks = store.registry.take_dirty_stacks().expect("the registry is new");
        let cycles = Mutex::new(CycleState::new(dirty_stacks));
        Self { cycles, freeing: ThreadSet::default(), demand: Demand::default(), store }
    }

    #[inline]
    pub(crate) fn reclaim(&self) -> Result<Cycle, Error> {
        Run::with(&self.store, &self.freeing, |run| {
            if self.freeing.has_caller() {
                return Err(stackwalk::Error::NestedWalk.into());
            }
            let mut state = self.cycles.lock();
            // An open cycle took its candidates before this call, so it cannot stand for ours.
            run.finish(&mut state)?;
            match run.advance(&mut state, None)? {
                Slice::Finished(cycle) => Ok(cycle),
                Slice::Unfinished => unreachable!("a slice with no time limit ends its cycle"),
            }
        })
    }

    pub(crate) fn advance(self: &Arc<Self>, until: Option<Instant>) -> Result<Slice, Error> {
        Run::with(&self.store, &self.freeing, |run| {
            let Some(mut state) = self.cycles.try_lock() else { return Ok(Slice::Unfinished) };
            let slice = run.advance(&mut state, until)?;
            if let Some(walk) = state.walk() {
                let core = Arc::downgrade(self);
                walk.when_awaited(move || core.upgrade().is_some_and(|core| core.finish_walk()));
            }
            Ok(slice)
        })
    }

    /// Marks to the end, for another walk that is waiting. The sweep is left to the next slice: it runs
    /// destructors, and the caller may hold another cache's lock.
    fn finish_walk(&self) -> bool {
        let finish = |run: &mut Run<'_>| {
            self.cycles.try_lock().map_or(Ok(false), |mut it| run.finish_walk(&mut it))
        };
        Run::with(&self.store, &self.freeing, finish).unwrap_or(false)
    }

    /// Runs `work`, counted as blocked, once any cycle under way has ended or is telling of a free.
    #[inline]
    pub(crate) fn between_cycles<T>(
        &self,
        work: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        Run::with(&self.store, &self.freeing, |run| {
            let mut state = (!self.freeing.has_caller()).then(|| self.cycles.lock());
            state.iter_mut().try_for_each(|state| run.finish(state))?;
            work()
        })
    }

    /// Makes a change to the ledger that may retire bodies, and so make a cycle due.
    pub(crate) fn retiring<R>(&self, change: impl FnOnce(&mut Ledger) -> R) -> R {
        let mut ledger = self.store.ledger.lock();
        let result = change(&mut ledger);
        let due = ledger.is_due(self.store.config.threshold);
        drop(ledger);
        if due {
            self.demand.request();
        }
        result
    }

    /// Reserves an extent, after whatever cycles that takes or that are due.
    pub(crate) fn find_room(
        &self,
        size: usize,
        align: usize,
    ) -> Result<Option<(BodyId, Extent)>, Error> {
        let Store { config, ledger, .. } = &self.store;
        let mut ledger = ledger.lock();
        if config.reclaimer == Reclaimer::Off {
            return Ok(ledger.reserve(size, align));
        }
        let overdue = ledger.is_due(config.threshold) && !self.demand.request();
        if !overdue && let Some(room) = ledger.reserve(size, align) {
            return Ok(Some(room));
        }
        drop(ledger);

        let began = Instant::now();
        let room = self.make_room(size, align);
        if let Some(carrier) = Carrier::current() {
            tell_pause(&config.observers, Pause::since(began, carrier.id(), PauseKind::Space));
        }
        room
    }

    #[cold]
    fn make_room(&self, size: usize, align: usize) -> Result<Option<(BodyId, Extent)>, Error> {
        let mut freed_before_evicting = None;
        loop {
            let cycle = self.reclaim();
            let mut ledger = self.store.ledger.lock();
            if let Some(room) = ledger.reserve(size, align) {
                return Ok(Some(room));
            }
            cycle?;
            // If stacks held all that was just evicted, evicting more would only lose hot code.
            let freed = Some(ledger.stats().freed);
            let evicted = freed != freed_before_evicting && ledger.evict(size);
            drop(ledger);
            if !evicted && !self.store.registry.run_last_resorts() {
                return Ok(None);
            }
            freed_before_evicting = freed;
        }
    }
}

impl fmt::Debug for Core {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CodeCache").field("config", &self.store.config).finish_non_exhaustive()
    }
}
