//! The parts of a cache that hold code, and the steps that take several of them: making a body runnable, and freeing it.

mod feature;
mod reuse;

pub(crate) use feature::{Feature, Listed, PointerMarker};
pub(crate) use stackwalk::internal::fork::Locks;

use crate::body::{BodyId, BodySlot, CacheId, Location};
use crate::config::{Config, Reclaimer};
use crate::deferred_panic::{DeferredPanic, tell_pause};
use crate::error::Error;
use crate::ledger::{self, Attachment, Dead, EmptyGroup, EntryState, Ledger};
use crate::observer::Body;
use crate::sites::Sites;
use crate::space::{Extent, Index, Layout, Space};
use crate::stats::Stats;
use crate::symbol::Symbol;
use crate::sys::{self, CodeMemory, Reservation};
use crate::unwinder::Unwinder;
use feature::Features;
use reuse::Reuse;
use stackwalk::Walker;
use stackwalk::internal::Erasable;
use stackwalk::internal::undisturbed;
use stackwalk::sync::{Mutex, ThreadSet, plain};
use stackwalk::{Registry, WalkOptions};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// The most bytes of empty pages that stay for the installs to come.
const MOST_WANTED_SOON: usize = 2 << 20;

type PauseObserver = dyn Fn(stackwalk::Pause) + Send + Sync;

/// Code that has been written, and that nothing leads to yet.
#[derive(Clone, Copy)]
pub(crate) struct Written<'a> {
    pub(crate) location: Location,
    pub(crate) extent: Extent,
    pub(crate) entry: Option<&'a EntryState>,
    pub(crate) symbol: Option<&'a Arc<Symbol>>,
    /// The caller keeps them for as long as the body.
    pub(crate) sites: Option<&'a Arc<Sites>>,
    /// Whether its code may change from now on.
    pub(crate) is_patchable: bool,
}

pub(crate) struct Store {
    pub(crate) config: Config,
    pub(crate) registry: Registry,
    /// False in a forked child that has none of the code. Relaxed: it changes only while that has one thread.
    pub(crate) has_code: AtomicBool,
    /// What a call erases from the stack as it returns, if the walker would otherwise find it.
    pub(crate) erasable: Option<Erasable>,
    pub(crate) features: Features,
    pub(crate) space: Space,
    pub(crate) ledger: Arc<Mutex<Ledger>>,
    /// The statistics that neither the ledger nor the space keeps.
    pub(crate) counters: plain::Mutex<Stats>,
    pub(crate) index: Arc<Index>,
    /// Dropped before the memory.
    pub(crate) unwinder: Unwinder,
    pub(crate) memory: CodeMemory,
    reuse: Reuse,
    /// Addresses within reach of the code, if any could be had.
    pub(crate) data: Option<Arc<Reservation>>,
    /// The threads that are telling the observers of an install. A fork waits for them.
    pub(crate) telling: ThreadSet,
    /// The thread that keeps cycles from running, while it is in the embedder's code. It cannot start one.
    pub(crate) called_back: ThreadSet,
    /// The registry holds it only weakly.
    _tell_pauses: Arc<PauseObserver>,
}

impl Store {
    pub(crate) fn new(mut config: Config, features: Vec<Listed>) -> Result<Self, Error> {
        if !(Config::MIN_CAPACITY..=Config::MAX_CAPACITY).contains(&config.capacity) {
            return Err(Error::Capacity(config.capacity));
        }
        config.threshold.take_if(|_| config.reclaimer == Reclaimer::Off);
        // First: forks are counted from when a registry is made.
        let registry = config.registry.take().unwrap_or_else(|| {
            let own = Registry::default();
            own.set_deadline(config.deadline);
            own
        });
        let (id, layout) = (CacheId::fresh(), Layout::of(&config));
        let (memory, data) = sys::place(layout.len(), &config)?;
        let observers = config.observers.clone();
        let tell_pauses: Arc<PauseObserver> = Arc::new(move |pause| tell_pause(&observers, pause));
        registry.add_pause_observer(Arc::downgrade(&tell_pauses));
        let ledger = Arc::new(Mutex::new(Ledger::new(id, memory.address(0))));
        ledger::no_body::watch(&ledger);
        Ok(Self {
            registry,
            has_code: true.into(),
            erasable: Erasable::new(memory.range())
                .filter(|_| config.walker == Walker::Conservative),
            features: Features(features),
            space: Space::new(layout),
            ledger,
            counters: Default::default(),
            index: Arc::new(Index::new(id, memory.range())?),
            unwinder: Unwinder::new(memory.range()),
            memory,
            reuse: Reuse::default(),
            data: data.map(Arc::new),
            telling: ThreadSet::default(),
            called_back: ThreadSet::default(),
            _tell_pauses: tell_pauses,
            config,
        })
    }

    /// Whoever finds a body counted as freed also finds its bytes free.
    pub(crate) fn stats(&self) -> Stats {
        let mut stats = *self.counters.lock();
        (stats.backing, stats.coherence) = self.memory.methods();
        let slots = self.ledger.lock().fill_in(&mut stats);
        self.space.fill_in(&mut stats);
        stats.metadata_bytes += self.index.bytes_for(slots, stats.resident_bytes);
        stats
    }

    pub(crate) fn walk_options(&self) -> WalkOptions {
        let mut options = WalkOptions::new(self.memory.range(), self.config.walker);
        (options.deadline, options.interrupts) = (self.config.deadline, self.config.interrupts);
        if self.ledger.lock().is_any_exposed() {
            stackwalk::internal::await_calls(&mut options);
        }
        self.features.used().for_each(|feature| feature.adjust_walk(self, &mut options));
        options
    }

    /// Makes a change to the ledger, tells the features, and has the sites follow their entries.
    #[inline]
    pub(crate) fn change<R>(&self, change: impl FnOnce(&mut Ledger) -> R) -> R {
        let (result, has_stale_sites) = self.change_without_relinking(change);
        if has_stale_sites {
            // No cycle walks until a later try has succeeded.
            let _ = undisturbed(|| self.relink());
        }
        result
    }

    /// For a caller that holds a lock, and [relinks](Self::relink) later. Also says whether that is needed.
    #[inline]
    pub(crate) fn change_without_relinking<R>(
        &self,
        change: impl FnOnce(&mut Ledger) -> R,
    ) -> (R, bool) {
        let mut ledger = self.ledger.lock();
        let result = change(&mut ledger);
        self.features.used().for_each(|feature| feature.changed(self, &mut ledger));
        ledger.forget_changes();
        (result, ledger.has_stale_sites())
    }

    pub(crate) fn relink(&self) -> Result<(), Error> {
        self.features.used().try_for_each(|feature| feature.relink(self))
    }

    /// Makes `bodies` known to the features, the cores, the unwinder, the index and the observers (rule 14). Once that
    /// has succeeded, only a cycle may free them.
    pub(crate) fn make_runnable(&self, bodies: &[Written<'_>]) -> Result<DeferredPanic, Error> {
        self.features.used().try_for_each(|feature| feature.publishing(self, bodies))?;
        for Written { location, extent, .. } in bodies {
            // SAFETY: the padding is part of an extent to which nothing leads yet.
            unsafe {
                self.memory.fill_with_traps(extent.offset + location.len..extent.range().end)
            }?;
        }
        let extents = bodies.iter().map(|it| it.extent.range());
        self.reuse.publish(|fetched| self.memory.make_visible(extents, fetched))?;
        if self.config.unwindable {
            let mut described = bodies.iter().filter_map(|it| Some((it.location, it.symbol?)));
            (described.try_for_each(|(location, symbol)| self.unwinder.describe(location, symbol)))
                .inspect_err(|_| self.unwinder.forget(bodies.iter().map(|it| it.location)))?;
        }

        for &Written { location, symbol, sites, .. } in bodies {
            self.index.insert(location, symbol.cloned(), sites.map(|it| &**it));
        }
        let mut panic = DeferredPanic::default();
        if !self.config.observers.is_empty() {
            self.telling
                .with_caller(|| bodies.iter().for_each(|it| self.tell_installed(it, &mut panic)));
        }
        Ok(panic)
    }

    /// Makes foreign bodies known to the index and the observers. Their owner has made them runnable.
    pub(crate) fn make_known_outside(
        &self,
        bodies: impl Iterator<Item = (Location, Option<Arc<Symbol>>)>,
    ) -> DeferredPanic {
        let mut panic = DeferredPanic::default();
        for (location, symbol) in bodies {
            self.index.insert(location, symbol, None);
            if !self.config.observers.is_empty() {
                // SAFETY: it is not yet installed, so it cannot be retired, and its owner does not write it now.
                let body = unsafe { self.observe(location) };
                self.telling
                    .with_caller(|| panic.tell(&self.config.observers, |it| it.installed(&body)));
            }
        }
        panic
    }

    fn tell_installed(
        &self,
        &Written { location, is_patchable, .. }: &Written<'_>,
        panic: &mut DeferredPanic,
    ) {
        let words = (location.start.0..location.start.0 + location.len).step_by(8).map(|at| {
            // SAFETY: it is an aligned word of the body's extent, which a patch changes by one atomic store.
            unsafe { &*std::ptr::with_exposed_provenance::<AtomicU64>(at) }.load(Relaxed)
        });
        let copy = is_patchable.then(|| Vec::from_iter(words.flat_map(u64::to_ne_bytes)));
        // SAFETY: the body is written, has no patchable part, and is not yet installed, so it cannot be retired.
        let code =
            copy.as_ref().map_or_else(|| unsafe { code_at(location) }, |it| &it[..location.len]);
        let body = Body { location, symbol: self.index.symbol(location.body), code };
        panic.tell(&self.config.observers, |observer| observer.installed(&body));
    }

    /// The published ones among `bodies`.
    ///
    /// # Safety
    /// None of them is written or freed while the result lives.
    pub(crate) unsafe fn observed(&self, bodies: impl Iterator<Item = BodySlot>) -> Vec<Body<'_>> {
        // SAFETY: the caller keeps each as it is.
        bodies
            .filter_map(|slot| self.index.locate(slot))
            .map(|it| unsafe { self.observe(it) })
            .collect()
    }

    /// # Safety
    /// As for `observed`.
    unsafe fn observe(&self, location: Location) -> Body<'_> {
        let symbol = self.index.symbol(location.body);
        let is_readable = symbol.is_some() || self.memory.range().contains(&location.start);
        // SAFETY: the caller keeps it as it is.
        let code = if is_readable { unsafe { code_at(location) } } else { &[] };
        Body { location, symbol, code }
    }

    /// Frees a reserved body, or leaves it to a cycle if another body still names it.
    pub(crate) fn cancel(&self, body: BodyId) {
        if let Some(dead) = self.change(|ledger| ledger.cancel(body.slot)) {
            // SAFETY: the ledger has condemned it.
            undisturbed(|| unsafe { self.free(&[dead], &mut Vec::new(), false) });
        }
    }

    /// Unindexes, fills with traps and only then reuses. Gives what [`Ledger::erase`] does.
    ///
    /// A caller that `is_installing` code would soon fault in again the pages that one due cycle empties, so those stay.
    ///
    /// # Safety
    /// The caller has just condemned `dead`.
    pub(crate) unsafe fn free(
        &self,
        dead: &[Dead],
        attachments: &mut Vec<Attachment>,
        is_installing: bool,
    ) -> usize {
        self.features.used().for_each(|feature| feature.freeing(self, dead));
        let own = dead.iter().filter(|it| !it.extent.is_outside());
        self.unwinder.forget(own.clone().filter_map(|it| self.index.locate(it.id.slot)));
        self.index.remove(dead.iter().map(|it| it.id.slot));
        for Dead { extent, .. } in own.clone() {
            // Traps only make a later bug loud. If they cannot be written, reuse is still safe.
            // SAFETY: nothing reaches the body, and its extent is not yet free for others.
            let _ = unsafe { self.memory.fill_with_traps(extent.range()) };
        }
        if own.clone().any(Dead::may_have_run) {
            self.reuse.note_free();
        }
        let threshold = self.config.threshold.filter(|_| is_installing);
        let wanted_soon =
            threshold.map_or(0, |bytes| MOST_WANTED_SOON.min(bytes.saturating_mul(2)));
        // SAFETY: condemning has made their extents ours.
        unsafe { self.space.free(own.map(|it| it.extent), &self.memory, &self.index, wanted_soon) };
        let mut ledger = self.ledger.lock();
        let (freed, empty) = (ledger.erase(dead, attachments), ledger.withdraw_empty_slots());
        drop(ledger);
        if !empty.is_empty() {
            self.discard_slots(empty);
        }
        freed
    }

    /// Gives back to the system the records of slots that the ledger has withdrawn.
    fn discard_slots(&self, groups: Vec<EmptyGroup>) {
        for group in &groups {
            // SAFETY: it is of our ledger, which gives out none of its slots meanwhile.
            unsafe {
                group.discard();
                self.index.discard_slots(group.number);
            }
        }
        self.ledger.lock().restore_slots(groups);
    }
}

/// # Safety
/// The body is not written or freed while the result lives.
pub(crate) unsafe fn code_at<'a>(Location { start, len, .. }: Location) -> &'a [u8] {
    // SAFETY: executable memory is readable, and the caller keeps this part as it is.
    unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(start.0), len) }
}

impl Drop for Store {
    /// Debuggers must forget the code before its memory goes.
    fn drop(&mut self) {
        if self.config.observers.is_empty() || self.memory.ensure_not_forked().is_err() {
            return;
        }
        // SAFETY: nothing else has the cache, and its memory is unmapped only after this returns.
        let bodies = unsafe { self.observed(self.ledger.lock().bodies().map(|it| it.id.slot)) };
        let mut panic = DeferredPanic::default();
        undisturbed(|| panic.tell(&self.config.observers, |observer| observer.closing(&bodies)));
        if !std::thread::panicking() {
            panic.resume();
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn slots_whose_records_have_gone_back_to_the_system_are_used_again() {
        let cache = crate::CodeCache::new(Config::default()).unwrap();
        let highest_slot = || {
            let regions =
                Vec::from_iter((0..8 * crate::space::GROUP).map(|_| cache.reserve(1, 1).unwrap()));
            regions.iter().map(|it| it.body().slot).max()
        };
        assert_eq!(highest_slot(), highest_slot());
    }
}
