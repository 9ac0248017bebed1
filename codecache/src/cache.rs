//! The cache itself: its parts, and the questions that it answers.

use crate::config::Config;
use crate::error::Error;
use crate::held_panic::HeldPanic;
use crate::observer::Observer;
use crate::reclaim::{CycleState, Demand};
use crate::space::Index;
use crate::stats::Stats;
use crate::symbol::Symbol;
use crate::sys::CodeMemory;
use crate::table::{BodyId, CacheId, Ledger, Life, Location};
use crate::unwinder::Unwinder;
use stackwalk::sync::{Mutex, ThreadSet};
use stackwalk::{Carrier, CodeAddr, Pause, Registry, WalkOptions};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

/// A bounded store of machine code that frees each body once nothing can run it.
///
/// Clones share one cache. Its memory is unmapped when the last clone, [`Entry`](crate::Entry),
/// [`Pin`](crate::Pin) and [`Region`](crate::Region) have gone.
#[derive(Clone)]
pub struct CodeCache {
    pub(crate) shared: Arc<Shared>,
}

/// `cycles` is taken before `ledger`, and only by a thread that counts as blocked.
pub(crate) struct Shared {
    pub(crate) config: Config,
    pub(crate) registry: Registry,
    pub(crate) cycles: Mutex<CycleState>,
    /// The thread that holds `cycles`, while it tells the observers of a free.
    pub(crate) freeing: ThreadSet,
    pub(crate) ledger: Mutex<Ledger>,
    pub(crate) demand: Demand,
    pub(crate) index: Index,
    pub(crate) memory: CodeMemory,
}

impl CodeCache {
    /// Maps an empty cache, with a [`Registry`] of its own.
    pub fn new(mut config: Config) -> Result<Self, Error> {
        if !(Config::MIN_CAPACITY..=Config::MAX_CAPACITY).contains(&config.capacity) {
            return Err(Error::Capacity(config.capacity));
        }
        let memory = CodeMemory::new(Ledger::FIRST_OFFSET + config.capacity, config.debuggable)?;
        if config.unwindable {
            config.observers.push(Arc::new(Unwinder::default()));
        }
        let observers = config.observers.clone();
        let registry = Registry::with_pause_observer(move |pause| tell_pause(&observers, pause));
        let dirty_stacks = registry.take_dirty_stacks().expect("the registry is new");
        let id = CacheId::fresh();
        let shared = Shared {
            registry,
            cycles: Mutex::new(CycleState::new(dirty_stacks)),
            freeing: ThreadSet::default(),
            ledger: Mutex::new(Ledger::new(id, config.capacity)),
            demand: Demand::default(),
            index: Index::new(id, memory.range())?,
            memory,
            config,
        };
        Ok(Self { shared: Arc::new(shared) })
    }

    /// The threads and stacks that may run this cache's code. Register coroutine stacks with it.
    #[inline]
    pub fn registry(&self) -> &Registry {
        &self.shared.registry
    }

    /// Runs `work` with this thread as a carrier, which may [call](crate::Entry::call) this cache's
    /// code. A cycle waits for each carrier to reach a [safepoint](Carrier::safepoint), unless it is
    /// [blocked](Carrier::blocking).
    pub fn attach<R>(&self, work: impl FnOnce(Carrier) -> R) -> Result<R, Error> {
        Ok(self.registry().attach(work)?)
    }

    /// Its [`Config::capacity`].
    pub fn capacity(&self) -> usize {
        self.shared.config.capacity
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }

    /// The addresses at which this cache's code can lie.
    pub fn code_range(&self) -> Range<CodeAddr> {
        self.shared.memory.range()
    }

    /// Options for walking the [`registry`](Self::registry) as this cache's cycles do.
    pub fn walk_options(&self) -> WalkOptions {
        self.shared.walk_options()
    }

    /// The published body that `pc` lies in, or just past: a last call returns there.
    ///
    /// It takes no lock and does not allocate, so a signal handler may call it.
    #[inline]
    pub fn lookup(&self, pc: CodeAddr) -> Option<Location> {
        self.shared.index.lookup(pc)
    }

    /// What was [said](crate::Region::describe) of a body that has not been freed. It takes no lock,
    /// but it allocates.
    pub fn symbol(&self, body: BodyId) -> Option<Arc<Symbol>> {
        self.shared.index.symbol(body)
    }

    /// Unlinks `body` from its entry, and says whether it did. A stale id does nothing. Nor does that
    /// of a `CacheModule`'s stub or data object, which only the module can free.
    pub fn retire(&self, body: BodyId) -> bool {
        self.shared.retiring(|ledger| {
            let current = ledger.find(body).is_ok_and(|body| {
                body.life == Life::Current
                    && !body.entry.as_ref().is_some_and(|it| it.is_permanent())
            });
            if current {
                ledger.retire(body.slot);
            }
            current
        })
    }

    /// The counters as they are now.
    pub fn stats(&self) -> Stats {
        self.shared.ledger.lock().stats()
    }
}

impl Shared {
    fn walk_options(&self) -> WalkOptions {
        let mut options = WalkOptions::new(self.memory.range(), self.config.walker);
        options.deadline = self.config.deadline;
        #[cfg(not(loom))]
        {
            options.interrupts = self.config.interrupts;
        }
        options
    }

    pub(crate) fn cycle_walk_options(&self) -> WalkOptions {
        let mut options = self.walk_options();
        options.report_pauses = !self.config.observers.is_empty();
        options
    }

    pub(crate) fn cycle_is_due(&self, ledger: &Ledger) -> bool {
        self.config.threshold.is_some_and(|bytes| ledger.newly_retired >= bytes.max(1))
    }

    /// Makes a change to the ledger that may retire bodies, and so make a cycle due.
    pub(crate) fn retiring<R>(&self, change: impl FnOnce(&mut Ledger) -> R) -> R {
        let mut ledger = self.ledger.lock();
        let result = change(&mut ledger);
        let due = self.cycle_is_due(&ledger);
        drop(ledger);
        if due {
            self.demand.request();
        }
        result
    }
}

impl Drop for Shared {
    /// Debuggers and unwinders must forget the code before its memory goes.
    fn drop(&mut self) {
        if self.config.observers.is_empty() || self.memory.ensure_not_forked().is_err() {
            return;
        }
        // An observer may start a walk, and nobody is left to finish this one.
        self.cycles.lock().abandon();
        let ids: Vec<_> = self.ledger.lock().bodies().map(|body| body.id).collect();
        // SAFETY: nothing else has the cache, and its memory is unmapped only after this returns.
        let bodies = unsafe { self.observed(&ids) };
        let mut panic = HeldPanic::default();
        panic.tell(&self.config.observers, |observer| observer.closing(&bodies));
        if !std::thread::panicking() {
            panic.resume();
        }
    }
}

pub(crate) fn tell_pause(observers: &[Arc<dyn Observer>], pause: Pause) {
    let mut ignored = HeldPanic::default();
    ignored.tell(observers, |observer| observer.pause(pause));
}

impl fmt::Debug for CodeCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CodeCache").field("config", &self.shared.config).finish_non_exhaustive()
    }
}
