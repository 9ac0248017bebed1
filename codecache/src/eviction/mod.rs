//! Eviction: what a full cache does to make room, and keeping that from costing more than it saves.

mod admission;
mod recency;
mod search;

pub use admission::Admission;

use crate::body::BodySlot;
use crate::code::Entry;
use crate::config::Reclaimer;
use crate::error::Error;
use crate::invalidate::invalidate;
use crate::ledger::{Ledger, Life};
use crate::reclaim::{Core, Request};
use crate::space::Extent;
use crate::store::{Feature, Locks, Store};
use recency::{Recency, Warmth};
use stackwalk::internal::Throttle;
use stackwalk::sync::plain::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

#[derive(Default)]
pub(crate) struct Eviction {
    /// It is locked only under the ledger's lock.
    recency: Mutex<Recency>,
    /// The ledger's count of installs when bodies were last cooled. Relaxed: that lock guards it.
    cooled_at: AtomicU64,
    /// From when room runs short until the cache is half empty. Relaxed: a stale value only admits or delays one compile.
    is_short: AtomicBool,
    compiles: Throttle,
    /// Absent until a body may be evicted, so that a program in which none is does not link it. It is locked only under the
    /// ledger's lock.
    evict: Mutex<Option<Evict>>,
}

/// Says whether the next cycle may make the room.
type Evict = fn(&Core, Request) -> Result<bool, Error>;

/// Comes before any body may be evicted.
pub(crate) fn start(store: &Store) {
    let (eviction, _ledger) = (store.features.get::<Eviction>(), store.ledger.lock());
    *eviction.evict.lock() = Some(evict);
}

fn evict(core: &Core, request: Request) -> Result<bool, Error> {
    let evicted = search::evict(&core.store, request);
    core.store.relink()?;
    if let Some(parked) = evicted.as_ref().filter(|it| !it.is_empty()) {
        // Those that get no pads stay, as they would have.
        _ = invalidate(core, parked);
    }
    Ok(evicted.is_some())
}

impl<F> Entry<F> {
    /// Lets a full cache retire this entry's bodies, coldest first.
    ///
    /// To learn which are cold, the cache now and then points the cell of an evictable entry at its
    /// fallback while keeping the body. So machine code that calls through the cell needs a
    /// [fallback](Self::set_fallback), which should try [`revive`](Self::revive) first.
    /// [`call`](Self::call) does that itself. An entry that a body calls through is not evicted until
    /// it has one.
    pub fn set_evictable(&self, evictable: bool) {
        start(self.store());
        self.store().change(|ledger| ledger.set_evictable(self.state(), evictable));
    }
}

/// The queue that a body belongs in, if it may be evicted.
fn warmth_of(store: &Store, ledger: &Ledger, slot: BodySlot) -> Option<Warmth> {
    let body = ledger.body(slot);
    // SAFETY: it is published, and cannot be condemned while the ledger is borrowed.
    let can_land = || unsafe { store.index.sites(slot) }.is_some_and(|it| !it.landable.is_empty());
    match body.life {
        Life::Current if body.entry.as_ref()?.is_evictable() => Some(Warmth::Warm),
        Life::Cold => Some(Warmth::Cold),
        Life::Retired if store.config.evict_parked && can_land() => Some(Warmth::Retired),
        _ => None,
    }
}

impl Feature for Eviction {
    fn changed(&self, store: &Store, ledger: &mut Ledger) {
        let mut recency = self.recency.lock();
        for &slot in ledger.changed() {
            let warmth = warmth_of(store, ledger, slot);
            if warmth != recency.warmth(slot) {
                recency.requeue(slot, ledger.body(slot).extent().size, warmth);
            }
        }
        // Only after an install, and not on revival: code that fits must settle, however much of it is hot.
        if self.cooled_at.load(Relaxed) != ledger.counts.installed {
            self.cooled_at.store(ledger.counts.installed, Relaxed);
            while let Some(slot) = recency.next_to_cool(store.space.free_bytes()) {
                recency.requeue(slot, ledger.body(slot).extent().size, Some(Warmth::Cold));
                ledger.cool(slot);
            }
        }
    }

    fn freeze(&self) -> Box<dyn Locks + '_> {
        Box::new(())
    }
}

/// Runs cycles, and evicts between them, until there is room or nothing more can go.
#[cold]
pub(crate) fn make_room(core: &Core, request: Request) -> Result<Extent, Error> {
    let (store, mut freed_before_evicting) = (&core.store, None);
    if request.len >= store.config.capacity || store.config.reclaimer == Reclaimer::Off {
        return Err(refuse(store, request.len));
    }
    loop {
        let cycle = core.reclaim();
        if let Some(extent) = store.space.allocate(request.size, request.align) {
            return Ok(extent);
        }
        cycle?;
        let eviction = store.features.get::<Eviction>();
        eviction.is_short.store(true, Relaxed);
        let ledger = store.ledger.lock();
        let (freed, evict) = (Some(ledger.counts.freed), *eviction.evict.lock());
        drop(ledger);
        // If stacks have entered all that was just evicted, evicting more would only lose hot code.
        let evict = evict.filter(|_| freed != freed_before_evicting);
        if !evict.map_or(Ok(false), |evict| evict(core, request))? {
            return Err(refuse(store, request.len));
        }
        freed_before_evicting = freed;
    }
}

/// Says what is in the way of `requested` bytes.
fn refuse(store: &Store, requested: usize) -> Error {
    let (eviction, capacity) = (store.features.get::<Eviction>(), store.config.capacity);
    eviction.is_short.store(true, Relaxed);
    let (occupancy, ledger) = (store.space.lock(), store.ledger.lock());
    let (free, largest_free) = (store.space.free_bytes(), occupancy.allocator.largest_hole());
    let (retained, evictable) = (ledger.counts.retired_bytes, eviction.recency.lock().bytes());
    // Another thread's cycle may have freed bytes that it has yet to count.
    let fixed = store.space.used_bytes().saturating_sub(retained + evictable);
    Error::Full { requested, capacity, free, largest_free, fixed, evictable, retained }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn body_waits_as_warm_then_as_cold_and_once_retired_not_at_all_if_it_cannot_land() {
        let cache =
            crate::CodeCache::new(crate::Config { evict_parked: true, ..Default::default() })
                .unwrap();
        let (store, entry) = (&cache.core.store, cache.entry::<extern "C" fn()>());
        entry.set_evictable(true);
        // SAFETY: it is never called.
        let slot = unsafe { cache.publish(&entry, cache.reserve(16, 16).unwrap()) }.unwrap().slot;
        let warmth = || warmth_of(store, &store.ledger.lock(), slot);
        assert!(warmth() == Some(Warmth::Warm));
        store.change(|ledger| ledger.cool(slot));
        assert!(warmth() == Some(Warmth::Cold));
        entry.retire();
        assert!(warmth().is_none());
    }
}
