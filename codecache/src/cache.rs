//! The cache as its embedder sees it: a front over the parts.

use crate::body::{BodyId, Location};
use crate::code::{Batch, Entry, Pin, Region};
use crate::config::Config;
use crate::error::Error;
use crate::invalidate::{Landed, landed};
use crate::patch::{DataWord, Patches};
use crate::reclaim::{
    Admission, Background, Core, Cycle, Retained, Slice, find_retained, hand_on_at_forks,
};
use crate::roots::{self, Collector, Scan, ScanOptions, StackMaps};
use crate::stats::Stats;
use crate::store::Store;
use crate::symbol::Symbol;
use stackwalk::{Carrier, CodeAddr, Registry, ReturnAddr, WalkOptions};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A bounded store of machine code that frees each body once nothing can run it.
///
/// Clones share one cache. Its memory is unmapped when the last clone, [`Entry`](crate::Entry),
/// [`Pin`](crate::Pin) and [`Region`](crate::Region) have gone.
#[derive(Clone)]
pub struct CodeCache {
    pub(crate) core: Arc<Core>,
}

impl CodeCache {
    /// Maps an empty cache, with a [`Registry`] of its own unless [`Config::registry`] gives one.
    pub fn new(config: Config) -> Result<Self, Error> {
        let core = Arc::new(Core::new(Store::new(config)?));
        if core.store.config.inheritable {
            hand_on_at_forks(&core)?;
        }
        Ok(Self { core })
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

    /// A new entry, with no body yet.
    pub fn entry<F>(&self) -> Entry<F> {
        Entry::new(&self.core, false)
    }

    /// Reserves `len` bytes, aligned to `align` and to at least 32.
    ///
    /// If there is no room it runs a cycle, then [evicts](crate::Entry::set_evictable) cold code if that makes the room,
    /// runs the registry's [last resorts](Registry::run_last_resorts), and then fails with
    /// [`Error::Full`]. Those cycles wait for every carrier, up to the [deadline](crate::Config::deadline).
    /// If one fails and there is no room, the error is the cycle's.
    ///
    /// It also works on a cycle that is [due](crate::Config::threshold), but leaves that for a later call
    /// if a carrier does not answer at once. Either way it is a safepoint.
    pub fn reserve(&self, len: usize, align: usize) -> Result<Region, Error> {
        Region::reserve(&self.core, len, align)
    }

    /// Makes `region` the current body of `entry`, and retires the one before.
    ///
    /// # Safety
    /// The code keeps [the contract](crate#the-contract).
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

    /// An empty set of changes to [call sites](Region::call_site) and [data words](Region::data_word).
    pub fn patches(&self) -> Patches<'_> {
        Patches::new(&self.core)
    }

    /// Retires `body`, and sends each of its frames to its [`Landing`](crate::Landing) in place of returning into it.
    /// The next cycle then frees its code, however many stacks are parked inside. Gives false for a stale id, or one
    /// that has been invalidated already.
    ///
    /// When this returns it holds for the caller's own stack and those beneath it. Any other stack may go on in
    /// the body until [`await_invalidations`](Self::await_invalidations) has returned, so call that once you have
    /// invalidated all that you mean to.
    ///
    /// It waits for a cycle that another thread is running, and is a safepoint.
    ///
    /// # Errors
    /// [`Error::NotPrecise`] or [`Error::NoRoomForPads`]. The body is then as it was.
    pub fn invalidate(&self, body: BodyId) -> Result<bool, Error> {
        self.core.invalidate(&[body]).map(|count| count > 0)
    }

    /// Waits until every earlier [invalidation](Self::invalidate) holds on every stack: parked, copied, nested,
    /// blocked or running. It costs what a cycle does, but frees nothing and interrupts no carrier.
    ///
    /// It gives the invalidated bodies that can run all the same, which [`retained`](Self::retained) explains: a
    /// frame is in a call that was not declared or [cannot be diverted](stackwalk::Anchor::exit), or a pin, a hold or
    /// a direct caller has the body's address.
    ///
    /// # Errors
    /// As for [`reclaim`](Self::reclaim).
    pub fn await_invalidations(&self) -> Result<Vec<BodyId>, Error> {
        self.core.await_invalidations()
    }

    /// Tells a [`Landing`](crate::Landing) where its frame came from, given its own return address. It takes no lock.
    /// Gives `None` for an address that is in no pad.
    ///
    /// # Safety
    /// That address is still on the caller's stack. Either the caller has reached no safepoint since the landing
    /// was called, or an anchor shows that call to walkers. What the site's word points at lives no longer than that.
    #[inline]
    pub unsafe fn landed(&self, return_addr: ReturnAddr) -> Option<Landed> {
        // SAFETY: the frame keeps its pads.
        unsafe { landed(&self.core.store, return_addr) }
    }

    /// Says whether a compile is worth beginning now. Ask before each that you could do without, and keep the
    /// result until its code is published or refused.
    ///
    /// While there is room the answer is always yes. From when [`reserve`](Self::reserve) has had to evict or refuse,
    /// until the cache is half empty, such compiles get a sixth of the time. So hot code that does not fit runs little
    /// slower than with no compiler, where it would otherwise be compiled and evicted without end.
    pub fn admit(&self) -> Option<Admission<'_>> {
        self.core.pressure.admit(&self.core.store)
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
    /// A cycle may be left unfinished. Another walk of the [`registry`](Self::registry) then does the
    /// rest of its marking first.
    pub fn advance(&self, budget: Duration) -> Result<Slice, Error> {
        self.core.advance(Instant::now().checked_add(budget))
    }

    /// Starts a thread that runs the cycles which [`reserve`](Self::reserve) would otherwise run.
    /// Attachments are dropped on it.
    pub fn reclaim_in_background(&self) -> Result<Background, Error> {
        Background::start(&self.core)
    }

    /// Every retired body that has not been freed, oldest first, with what keeps it. It walks all
    /// stacks afresh.
    ///
    /// It waits for a cycle that is under way, and finishes one that [slices](Self::advance) have left.
    pub fn retained(&self) -> Result<Vec<Retained>, Error> {
        self.core.between_cycles(|| find_retained(&self.core))
    }

    /// The counters as they are now.
    pub fn stats(&self) -> Stats {
        self.core.store.stats()
    }
}

/// For a [garbage collector](crate::roots).
impl CodeCache {
    /// The [stack maps](Region::stack_map) of all its bodies, now and later, for [`ScanOptions::precise`].
    ///
    /// # Errors
    /// [`Error::NotPrecise`].
    pub fn stack_maps(&self) -> Result<Arc<dyn StackMaps>, Error> {
        roots::stack_maps(&self.core)
    }

    /// The [heap references](Region::heap_word) in every body that may yet run, retired ones too, with their values.
    /// Change them with [`patches`](Self::patches). Both work while a scan has the carriers stopped.
    pub fn heap_words(&self) -> Result<Vec<(DataWord, u64)>, Error> {
        roots::heap_words(&self.core.store)
    }

    /// Says that `address` has just been stored where [`Config::code_roots`] will find it. Call it after each such
    /// store or move, before the next safepoint and before the place that it came from is overwritten or returned to.
    /// Outside a cycle it is a fence and a load.
    ///
    /// Loading one needs no call. Like an address from an entry, it is then called or held before the next safepoint.
    #[inline]
    pub fn note_stored(&self, address: CodeAddr) {
        self.core.barrier.note(&self.core.store, address);
    }

    /// Runs a whole cycle in the same walk as a [scan](Collector::scan), which it lends to `collect`. The caller counts
    /// as blocked, and the carriers go on before code is freed.
    ///
    /// The scan also has the stacks that only the cycle needs. Any that `collect` leaves come again in the next scan.
    ///
    /// # Errors
    /// As for [`reclaim`](Self::reclaim). `collect` has then not been called.
    ///
    /// # Panics
    /// If `collector` is of another registry.
    #[inline]
    pub fn reclaim_during<R>(
        &self,
        collector: &Collector,
        options: &ScanOptions,
        collect: impl FnOnce(&Scan<'_>) -> R,
    ) -> Result<(R, Cycle), Error> {
        self.core.reclaim_during(collector, options, collect)
    }
}

impl fmt::Debug for CodeCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.core.fmt(f)
    }
}
