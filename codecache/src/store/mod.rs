//! The parts of a cache that hold code.

use crate::body::{BodyId, CacheId, Location};
use crate::config::Config;
use crate::deferred_panic::{DeferredPanic, tell_pause};
use crate::error::Error;
use crate::observer::Body;
use crate::sites::Sites;
use crate::space::{Extent, Index, Layout};
use crate::stats::Stats;
use crate::symbol::Symbol;
use crate::sys::CodeMemory;
use crate::table::{Attachment, Ledger};
use crate::unwinder::Unwinder;
use stackwalk::sync::{Mutex, ThreadSet};
use stackwalk::{Registry, WalkOptions};
use std::sync::Arc;

type PauseObserver = dyn Fn(stackwalk::Pause) + Send + Sync;

/// Code that has been written, and that nothing leads to yet.
#[derive(Clone, Copy)]
pub(crate) struct Written<'a> {
    pub(crate) location: Location,
    pub(crate) extent: Extent,
    pub(crate) symbol: Option<&'a Arc<Symbol>>,
    /// The caller gives them to the ledger next.
    pub(crate) sites: Option<&'a Sites>,
}

pub(crate) struct Store {
    pub(crate) config: Config,
    pub(crate) registry: Registry,
    pub(crate) ledger: Arc<Mutex<Ledger>>,
    pub(crate) index: Index,
    /// Dropped before the memory.
    unwinder: Unwinder,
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
        let memory = CodeMemory::new(Layout::of(&config).len(), &config)?;
        let (id, observers) = (CacheId::fresh(), config.observers.clone());
        let tell_pauses: Arc<PauseObserver> = Arc::new(move |pause| tell_pause(&observers, pause));
        registry.add_pause_observer(Arc::downgrade(&tell_pauses));
        Ok(Self {
            registry,
            publishing: ThreadSet::default(),
            _tell_pauses: tell_pauses,
            ledger: Ledger::new(id, memory.address(0), &config),
            index: Index::new(id, memory.range())?,
            unwinder: Unwinder::new(memory.range()),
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

    /// Makes a change to the ledger, and has the patchable sites follow before a cycle can begin (rule 21).
    #[inline]
    pub(crate) fn change<R>(&self, change: impl FnOnce(&mut Ledger) -> R) -> R {
        let mut ledger = self.ledger.lock();
        let result = change(&mut ledger);
        // No cycle begins until a later try has succeeded.
        let _ = ledger.patch_code(&self.memory);
        result
    }

    /// Makes `bodies` known to the cores, the unwinder, the index and the observers (rule 14). Once that has
    /// succeeded, only a cycle may free them.
    pub(crate) fn make_known<'a>(
        &self,
        bodies: impl Iterator<Item = Written<'a>> + Clone,
    ) -> Result<DeferredPanic, Error> {
        for Written { location, extent, .. } in bodies.clone() {
            // SAFETY: the padding is part of an extent to which nothing leads yet.
            unsafe {
                self.memory.fill_with_traps(extent.offset + location.len..extent.range().end)
            }?;
            self.memory.flush(extent.range());
        }
        self.memory.make_runnable(bodies.clone().map(|it| it.extent.range()))?;
        if self.config.unwindable {
            let mut described = bodies.clone().filter_map(|it| Some((it.location, it.symbol?)));
            (described.try_for_each(|(location, symbol)| self.unwinder.describe(location, symbol)))
                .inspect_err(|_| self.unwinder.forget(bodies.clone().map(|it| it.location)))?;
        }

        bodies.clone().for_each(|it| self.index.insert(it.location, it.symbol.cloned(), it.sites));
        let mut panic = DeferredPanic::default();
        if !self.config.observers.is_empty() {
            let ids = Vec::from_iter(bodies.map(|it| it.location.body));
            ids.into_iter().for_each(|id| self.tell_installed(id, &mut panic));
        }
        Ok(panic)
    }

    /// The caller has yet to install the body, so it cannot be retired.
    fn tell_installed(&self, id: BodyId, panic: &mut DeferredPanic) {
        let (ledger, copy) = (self.ledger.lock(), std::cell::OnceCell::new());
        // SAFETY: it is written. Only its call sites can change, and those under the lock.
        let Some(mut body) = (unsafe { self.observed(&[id]) }).pop() else { return };
        if ledger.has_sites(id.slot) {
            body.code = copy.get_or_init(|| body.code.to_vec());
        }
        drop(ledger);
        panic.tell(&self.config.observers, |observer| observer.installed(&body));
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
        self.unwinder.forget(dead.iter().filter_map(|id| self.index.locate(id.slot)));
        self.index.remove(dead);
        let extents: Vec<_> = {
            let mut ledger = self.ledger.lock();
            // SAFETY: the caller has condemned them.
            unsafe { ledger.seal_diversions(dead) };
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
    /// Debuggers must forget the code before its memory goes.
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
