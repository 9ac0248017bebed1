//! Making a cache from its parts and features, and the methods that belong to no feature.

use crate::body::{BodyId, Location};
use crate::checking::{self, MissingAnchor};
use crate::code::{Batch, CodeCache, Entry, Pin, Region};
use crate::config::Config;
use crate::error::Error;
use crate::reclaim::{Background, Core, Cycle, Slice};
use crate::stats::Stats;
use crate::store::{Listed, Store};
use crate::symbol::Symbol;
use crate::{allocator, data, eviction, foreign, fork, invalidate, patch, roots};
use stackwalk::internal::undisturbed;
use stackwalk::{Carrier, CodeAddr, Registry, WalkOptions, Walker};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

impl CodeCache {
    /// Maps an empty cache, with a [`Registry`] of its own unless [`Config::registry`] gives one.
    pub fn new(config: Config) -> Result<Self, Error> {
        let cache = Self::with_no_feature_in_use(config)?;
        let store @ Store { config, features, .. } = &cache.core.store;
        if config.code_roots.is_some() {
            features.get::<roots::Roots>();
        }
        // A body that has no landing may be called by one that has, and so matters too.
        if config.walker == Walker::Precise {
            features.get::<invalidate::Invalidation>();
        }
        if config.evict_parked {
            eviction::start(store);
        }
        Ok(cache)
    }

    /// For the default caches: `new` with the defaults, which links no feature that only a setting starts.
    #[doc(hidden)]
    pub fn with_default_config() -> Result<Self, Error> {
        Self::with_no_feature_in_use(Config::default())
    }

    fn with_no_feature_in_use(config: Config) -> Result<Self, Error> {
        let features = vec![
            Listed::of::<patch::Patching>(),
            Listed::of::<roots::Roots>(),
            Listed::of::<invalidate::Invalidation>(),
            Listed::of::<eviction::Eviction>(),
            Listed::of::<allocator::Allocator>(),
            Listed::of::<foreign::Foreign>(),
            Listed::of::<data::Data>(),
            Listed::of::<checking::Checking>(),
        ];
        let make = || Store::new(config, features).map(Core::new);
        undisturbed(|| fork::hand_on_at_forks(make)).map(|core| Self { core })
    }

    /// The threads and stacks that may run this cache's code. Register coroutine stacks with it.
    #[inline]
    pub fn registry(&self) -> &Registry {
        &self.core.store.registry
    }

    /// Runs `work` with this thread as a carrier, which may [call](crate::Entry::call) this cache's
    /// code. A cycle waits for each carrier to reach a [safepoint](Carrier::safepoint), unless it is
    /// [blocked](Carrier::blocking).
    ///
    /// It may be called from anywhere: inside another `attach`, to this cache or another; from a callback
    /// of native code that was called while blocked; or on a fiber that the cache has not been told of.
    /// [`Registry::attach`] has the details.
    pub fn attach<R>(&self, work: impl FnOnce(Carrier) -> R) -> Result<R, Error> {
        Ok(self.registry().attach(work)?)
    }

    /// Its [`Config::capacity`].
    pub fn capacity(&self) -> usize {
        self.core.store.config.capacity
    }

    /// The addresses at which this cache's code can lie. With the precise walker, the last part is for pads.
    pub fn code_range(&self) -> Range<CodeAddr> {
        self.core.store.memory.range()
    }

    /// Options for walking the [`registry`](Self::registry) as this cache's cycles do.
    pub fn walk_options(&self) -> WalkOptions {
        self.core.store.walk_options()
    }

    /// The published body that `pc` lies in, or just past: a last call returns there.
    ///
    /// It takes no lock and does not allocate, so a signal handler may call it.
    #[inline]
    pub fn lookup(&self, pc: CodeAddr) -> Option<Location> {
        self.core.store.index.lookup(pc)
    }

    /// What was [said](crate::Region::describe) of a body that has not been freed. It takes no lock,
    /// but it allocates.
    pub fn symbol(&self, body: BodyId) -> Option<Arc<Symbol>> {
        self.core.store.index.symbol(body)
    }

    /// The calls with no anchor that [`Config::check_anchors`] has found, in bodies that have not been freed since.
    pub fn missing_anchors(&self) -> Vec<MissingAnchor> {
        checking::missing_anchors(&self.core.store)
    }

    /// A new entry, with no body yet.
    pub fn entry<F>(&self) -> Entry<F> {
        Entry::new(&self.core, false)
    }

    /// Reserves `len` bytes, aligned to `align` and to at least 32.
    ///
    /// If there is no room it runs a cycle, then [evicts](crate::Entry::set_evictable) cold code if that makes the room,
    /// and otherwise fails with
    /// [`Error::Full`]. Those cycles wait for every carrier, up to the [deadline](crate::Config::deadline).
    /// If one fails and there is no room, the error is the cycle's.
    ///
    /// It also works on a cycle that is [due](crate::Config::threshold), but leaves that for a later call
    /// if a carrier does not answer at once. Either way it is a safepoint.
    pub fn reserve(&self, len: usize, align: usize) -> Result<Region, Error> {
        Region::reserve(&self.core, len, align, eviction::make_room)
    }

    /// Makes `region` the current body of `entry`, and retires the one before.
    ///
    /// # Safety
    /// The code keeps [the contract](crate::choosing#the-contract).
    ///
    /// # Panics
    /// If `entry` or `region` is of another cache.
    pub unsafe fn publish<F>(&self, entry: &Entry<F>, region: Region) -> Result<BodyId, Error> {
        let mut batch = self.batch();
        // SAFETY: both keep the same contract.
        let body = unsafe { batch.add(entry, region) };
        batch.publish().map(|()| body)
    }

    /// An empty batch.
    pub fn batch(&self) -> Batch<'_> {
        Batch::new(&self.core)
    }

    /// Pins a published body, unless a cycle has condemned it first.
    pub fn pin(&self, body: BodyId) -> Result<Pin, Error> {
        Pin::new(&self.core, &mut self.core.store.ledger.lock(), body)
    }

    /// Unlinks `body` from its entry, and says whether it did. A stale id does nothing. Nor does that
    /// of a `CacheModule`'s stub or data object, which only the module can free.
    pub fn retire(&self, body: BodyId) -> bool {
        self.core.retiring(|ledger| ledger.retire(body))
    }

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
        self.core.reclaim()
    }

    /// Works on a cycle for about `budget`, beginning one if none is under way. Carriers mount and
    /// unmount meanwhile, and any thread may take the next slice, which goes on where this one ends.
    ///
    /// A slice can overrun by one step: announcing the cycle, walking one stack, or freeing a few
    /// bodies. [`Reclaimer::StopTheWorld`](crate::Reclaimer::StopTheWorld) marks in one step. If another thread is at work on a
    /// cycle, this returns at once.
    ///
    /// For the allocator, a step may also be reading one batch of added fibers, or checking each thread once, at about 1 µs
    /// for a thread.
    ///
    /// A cycle may be left unfinished. Another walk of the [`registry`](Self::registry) then does the
    /// rest of its marking first.
    pub fn advance(&self, budget: Duration) -> Result<Slice, Error> {
        self.core.advance(Instant::now().checked_add(budget))
    }

    /// Starts a thread that runs the cycles which [`reserve`](Self::reserve) would otherwise run.
    /// Attachments are dropped on it.
    pub fn reclaim_in_background(&self) -> Result<Background, Error> {
        undisturbed(|| Background::start(&self.core))
    }

    /// The counters as they are now.
    pub fn stats(&self) -> Stats {
        self.core.store.stats()
    }
}
