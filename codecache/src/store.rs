//! The parts of a cache that hold code.

use crate::body::{BodyId, CacheId};
use crate::config::Config;
use crate::deferred_panic::{DeferredPanic, tell_pause};
use crate::error::Error;
use crate::observer::Body;
use crate::space::Index;
use crate::stats::Stats;
use crate::sys::CodeMemory;
use crate::table::{Attachment, Ledger};
use crate::unwinder::Unwinder;
use stackwalk::sync::{Mutex, ThreadSet};
use stackwalk::{Registry, WalkOptions};
use std::sync::Arc;

type PauseObserver = dyn Fn(stackwalk::Pause) + Send + Sync;

pub(crate) struct Store {
    pub(crate) config: Config,
    pub(crate) registry: Registry,
    pub(crate) ledger: Arc<Mutex<Ledger>>,
    pub(crate) index: Index,
    pub(crate) memory: CodeMemory,
    /// In an inheritable cache, the threads that are publishing. No fork finds one half done.
    pub(crate) publishing: ThreadSet,
    /// The registry holds it only weakly.
    _tell_pauses: Arc<PauseObserver>,
}

impl Store {
    pub(crate) fn new(mut config: Config) -> Result<Self, Error> {
        if !(Config::MIN_CAPACITY..=Config::MAX_CAPACITY).contains(&config.capacity) {
            return Err(Error::Capacity(config.capacity));
        }
        // First: forks are counted from when a registry is made.
        let registry = config.registry.take().unwrap_or_default();
        let memory = CodeMemory::new(Ledger::FIRST_OFFSET + config.capacity, &config)?;
        if config.unwindable {
            config.observers.push(Arc::new(Unwinder::new(memory.range())));
        }
        let (id, observers) = (CacheId::fresh(), config.observers.clone());
        let tell_pauses: Arc<PauseObserver> = Arc::new(move |pause| tell_pause(&observers, pause));
        registry.add_pause_observer(Arc::downgrade(&tell_pauses));
        Ok(Self {
            registry,
            publishing: ThreadSet::default(),
            _tell_pauses: tell_pauses,
            ledger: Ledger::new(id, memory.address(0), config.capacity),
            index: Index::new(id, memory.range())?,
            memory,
            config,
        })
    }

    pub(crate) fn stats(&self) -> Stats {
        let (backing, coherence) = self.memory.methods();
        Stats { backing, coherence, ..self.ledger.lock().stats() }
    }

    pub(crate) fn walk_options(&self) -> WalkOptions {
        let mut options = WalkOptions::new(self.memory.range(), self.config.walker);
        (options.deadline, options.interrupts) = (self.config.deadline, self.config.interrupts);
        options
    }

    /// The published ones among `bodies`.
    ///
    /// # Safety
    /// None of them is written or freed while the result lives.
    pub(crate) unsafe fn observed(&self, bodies: &[BodyId]) -> Vec<Body<'_>> {
        let published = bodies.iter().filter_map(|id| self.index.locate(id.slot));
        let observed = published.map(|location| {
            let start = std::ptr::with_exposed_provenance(location.start.0);
            // SAFETY: executable memory is readable, and the caller keeps this part as it is.
            let code = unsafe { std::slice::from_raw_parts(start, location.len) };
            Body { location, symbol: self.index.symbol(location.body), code }
        });
        observed.collect()
    }

    /// Unindexes, fills with traps and only then reuses. Gives what [`Ledger::erase`] does.
    ///
    /// # Safety
    /// The caller has condemned `dead`.
    pub(crate) unsafe fn free(&self, dead: &[BodyId], data: &mut Vec<Attachment>) -> usize {
        self.index.remove(dead);
        let extents: Vec<_> = {
            let ledger = self.ledger.lock();
            dead.iter().map(|id| ledger.extent(id.slot)).collect()
        };
        for extent in extents {
            // Traps only make a later bug loud. If they cannot be written, reuse is still safe.
            // SAFETY: nothing reaches the body, and its extent is not yet free for others.
            let _ = unsafe { self.memory.fill_with_traps(extent.range()) };
            self.memory.flush(extent.range());
        }
        self.ledger.lock().erase(dead, &self.memory, data)
    }
}

impl Drop for Store {
    /// Debuggers and unwinders must forget the code before its memory goes.
    fn drop(&mut self) {
        if self.config.observers.is_empty() || self.memory.ensure_not_forked().is_err() {
            return;
        }
        let ids: Vec<_> = self.ledger.lock().ids().collect();
        // SAFETY: nothing else has the cache, and its memory is unmapped only after this returns.
        let bodies = unsafe { self.observed(&ids) };
        let mut panic = DeferredPanic::default();
        panic.tell(&self.config.observers, |observer| observer.closing(&bodies));
        if !std::thread::panicking() {
            panic.resume();
        }
    }
}
