//! The code addresses that a runtime keeps in its heap (rule 22).

use super::Roots;
use crate::body::BodyId;
use crate::code::CodeCache;
use crate::ledger::Ledger;
use crate::store::Store;
use stackwalk::sync::Ordering::{Relaxed, SeqCst};
use stackwalk::sync::{AtomicBool, fence};
use stackwalk::{CodeAddr, plant};
use std::collections::BTreeSet;

/// Whether a cycle may have read the heap, and has yet to finish marking.
#[derive(Default)]
pub(super) struct StoreBarrier(AtomicBool);

impl StoreBarrier {
    /// The cycle has taken its candidates.
    pub(super) fn mark_heap(&self, store: &Store) {
        if store.config.code_roots.is_none() {
            return;
        }
        self.0.store(true, Relaxed);
        // Pairs with the fence in `note`: the hook finds that address, or the carrier finds the flag.
        fence(SeqCst);
        let bodies = in_heap(store);
        let mut ledger = store.ledger.lock();
        bodies.into_iter().for_each(|body| mark_stored(&mut ledger, body));
    }

    pub(super) fn lower(&self, store: &Store) {
        if store.config.code_roots.is_some() {
            // Relaxed: by now the cycle has marked every body whose address anybody has.
            self.0.store(false, Relaxed);
            store.ledger.lock().expose_suspects(|slot| store.index.take_stored(slot));
        }
    }
}

impl CodeCache {
    /// Says that `address` has just been stored where [`Config::code_roots`](crate::Config::code_roots) will find it. Call it after each such
    /// store or move, before the next safepoint and before the place that it came from is overwritten or returned to.
    /// Outside a cycle it is a fence and a few loads, and takes no lock.
    ///
    /// Loading one needs no call. Like an address from an entry, it is then called or held before the next safepoint.
    #[inline]
    pub fn note_stored(&self, address: CodeAddr) {
        plant!(ForgetStoredAddress => return);
        let store = &self.core.store;
        // Pairs with the fence in `mark_heap`.
        fence(SeqCst);
        if store.features.get::<Roots>().barrier.0.load(Relaxed) {
            mark(store, address);
        } else {
            // A call that asks nothing may follow it, though it is gone before the next cycle asks the heap (rule 27).
            store.index.note_stored(address);
        }
    }
}

#[cold]
fn mark(store: &Store, address: CodeAddr) {
    // First, so that an interrupt finds the address on this thread for as long as a sweep can run.
    let mut ledger = store.ledger.lock();
    store.index.lookup(address).inspect(|found| mark_stored(&mut ledger, found.body));
}

fn mark_stored(ledger: &mut Ledger, body: BodyId) {
    if ledger.find(body).is_some() {
        ledger.mark_exposed(body.slot);
    }
}

/// The bodies that the hook reports now.
pub(crate) fn in_heap(store: &Store) -> BTreeSet<BodyId> {
    let mut bodies = BTreeSet::new();
    if let Some(hook) = &store.config.code_roots {
        let mut keep = |address| bodies.extend(store.index.lookup(address).map(|found| found.body));
        store.called_back.with_caller(|| hook(&mut keep));
    }
    bodies
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn barrier_is_down_again_once_a_cycle_has_marked() {
        let config =
            crate::Config { code_roots: Some(std::sync::Arc::new(|_| ())), ..Default::default() };
        let cache = CodeCache::new(config).unwrap();
        cache.reclaim().unwrap();
        assert!(!cache.core.store.features.get::<Roots>().barrier.0.load(Relaxed));
    }
}
