//! When cycles run, and who runs them.

use super::background::Demand;
use super::cycle::{Cycle, CycleState, Limits, Run, Slice};
use super::pressure::Pressure;
use super::stored::StoreBarrier;
use crate::body::BodyId;
use crate::config::Reclaimer;
use crate::deferred_panic::tell_pause;
use crate::error::Error;
use crate::invalidate::invalidate;
use crate::space::Extent;
use crate::store::Store;
use crate::table::Ledger;
use stackwalk::sync::{Mutex, MutexGuard, ThreadSet};
use stackwalk::{Carrier, Pause, PauseKind, Walker};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// How long a cycle that is only due waits for the carriers: about what one on its core takes to answer.
const BRIEF_WAIT: Duration = Duration::from_micros(200);

/// A store, and the cycles that free it: what a cache and all its handles share.
pub(crate) struct Core {
    /// Taken before the ledger, and only by a thread that counts as blocked. Dropped before the store,
    /// whose observers may start a walk.
    pub(super) cycles: Mutex<CycleState>,
    /// Held while waiting for `cycles`, so that a thread which runs them back to back lets others in.
    pub(super) next_in_line: Mutex<()>,
    /// The thread that holds `cycles`, while it tells the observers of a free or of new pads, or asks the heap.
    pub(super) freeing: ThreadSet,
    pub(super) demand: Demand,
    /// Whether `reserve` may have a cycle to go on with. Relaxed: it is only a hint.
    left_open: AtomicBool,
    pub(crate) pressure: Pressure,
    pub(crate) barrier: StoreBarrier,
    pub(crate) store: Store,
}

impl Core {
    pub(crate) fn new(store: Store) -> Self {
        // Taken if it can be, so that `take_dirty_stacks` tells others that the registry has a user.
        let dirty_stacks = store
            .registry
            .take_dirty_stacks()
            .unwrap_or_else(|| store.registry.track_dirty_stacks());
        let cycles = Mutex::new(CycleState::new(dirty_stacks));
        Self {
            cycles,
            next_in_line: Mutex::new(()),
            freeing: ThreadSet::default(),
            demand: Demand::default(),
            left_open: AtomicBool::new(false),
            pressure: Pressure::new(),
            barrier: StoreBarrier::new(),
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
    pub(super) fn with_no_cycle_open<T>(
        &self,
        work: impl FnOnce(&mut Run<'_>, &mut CycleState) -> Result<T, Error>,
    ) -> Result<T, Error> {
        Run::with(self, |run| {
            if self.freeing.has_caller() {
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
        Run::with(self, |run| {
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
        Run::with(self, finish).unwrap_or(false)
    }

    /// Runs `work`, counted as blocked, once any cycle under way has ended or is telling of a free.
    #[inline]
    pub(crate) fn between_cycles<T>(
        &self,
        work: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        Run::with(self, |run| {
            let mut state = (!self.freeing.has_caller()).then(|| self.lock_cycles());
            state.iter_mut().try_for_each(|state| run.finish(state))?;
            work()
        })
    }

    /// Says how many of `bodies` it has invalidated.
    pub(crate) fn invalidate(&self, bodies: &[BodyId]) -> Result<usize, Error> {
        if self.store.config.walker != Walker::Precise {
            return Err(Error::NotPrecise("invalidation"));
        }
        let counted = bodies.iter().try_fold(0, |count, &body| {
            let attempt = || {
                Run::with(self, |run| {
                    let _no_sweep = (!self.freeing.has_caller()).then(|| self.lock_cycles());
                    run.telling(|panic| invalidate(&self.store, body, panic))
                })
            };
            let is_new = match attempt() {
                Err(Error::NoRoomForPads(_)) => self.reclaim().and_then(|_| attempt())?,
                outcome => outcome?,
            };
            Ok(count + usize::from(is_new))
        });
        self.store.memory.ensure_not_forked()?;
        // Another thread may have been first, and has diverted only its own.
        self.store.registry.divert_own_stacks();
        self.retiring(|_| ());
        counted
    }

    pub(crate) fn await_invalidations(&self) -> Result<Vec<BodyId>, Error> {
        self.with_no_cycle_open(|run, state| {
            run.mark_precisely(state)?;
            Ok(self.store.ledger.lock().still_runnable())
        })
    }

    /// The error for a region of `len` bytes, for which there is no room.
    #[cold]
    pub(crate) fn refuse(&self, len: usize) -> Error {
        self.pressure.note_shortage();
        self.store.ledger.lock().full(len, self.store.config.capacity)
    }

    /// Makes a change to the ledger that may retire bodies, and so make a cycle due.
    pub(crate) fn retiring<R>(&self, change: impl FnOnce(&mut Ledger) -> R) -> R {
        let threshold = self.store.config.threshold;
        let (result, due) = self.store.change(|ledger| (change(ledger), ledger.is_due(threshold)));
        if due {
            self.demand.request();
        }
        result
    }

    /// Reserves an extent, after whatever cycles that takes or that are due.
    pub(crate) fn find_room(
        self: &Arc<Self>,
        size: usize,
        align: usize,
    ) -> Result<Option<(BodyId, Extent)>, Error> {
        let Store { config, ledger, .. } = &self.store;
        let mut locked = ledger.lock();
        if config.reclaimer == Reclaimer::Off {
            return Ok(locked.reserve(size, align));
        }
        let overdue = locked.is_due(config.threshold) && !self.demand.request()
            || self.left_open.load(Relaxed);
        if !overdue && let Some(room) = locked.reserve(size, align) {
            return Ok(Some(room));
        }
        drop(locked);

        let began = Instant::now();
        let room = overdue.then(|| {
            self.work_on_due_cycle(began);
            ledger.lock().reserve(size, align)
        });
        let room =
            room.flatten().map_or_else(|| self.make_room(size, align), |room| Ok(Some(room)));
        if let Some(carrier) =
            Carrier::current().filter(|it| it.is_running_in(&self.store.registry))
        {
            tell_pause(&config.observers, Pause::since(began, carrier.id(), PauseKind::Space));
        }
        room
    }

    /// Does all of it that needs no wait. An error has been counted, and its caller wants only room.
    fn work_on_due_cycle(self: &Arc<Self>, now: Instant) {
        let slice = self.slice(|state| {
            let is_due = || self.store.ledger.lock().is_due(self.store.config.threshold);
            let waiting =
                if state.is_open() { Some(now) } else { is_due().then(|| now + BRIEF_WAIT) };
            waiting.map(|_| Limits { waiting, working: None })
        });
        self.left_open.store(matches!(slice, Ok(Slice::Unfinished)), Relaxed);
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
            self.pressure.note_shortage();
            // If stacks have entered all that was just evicted, evicting more would only lose hot code.
            let freed = Some(ledger.stats().freed);
            let evicted =
                if freed == freed_before_evicting { None } else { ledger.evict(size, align) };
            ledger.patch_code(&self.store.memory)?;
            drop(ledger);
            match evicted {
                Some(parked) if parked.is_empty() => {}
                // Those that get no pads stay, as they would have.
                Some(parked) => _ = self.invalidate(&parked),
                None if self.store.registry.run_last_resorts() => {}
                None => return Ok(None),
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
