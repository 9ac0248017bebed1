//! The code addresses that a runtime keeps in its heap (rule 22).

use crate::body::BodyId;
use crate::store::Store;
use stackwalk::sync::Ordering::{Relaxed, SeqCst};
use stackwalk::sync::{AtomicBool, fence};
use stackwalk::{CodeAddr, plant};
use std::collections::BTreeSet;

/// Whether a cycle may have read the heap, and has yet to finish marking.
pub(crate) struct StoreBarrier(AtomicBool);

impl StoreBarrier {
    pub(super) fn new() -> Self {
        Self(AtomicBool::new(false))
    }

    /// The cycle has taken its candidates.
    pub(super) fn mark_heap(&self, store: &Store) {
        self.0.store(true, Relaxed);
        // Pairs with the fence in `note`: the hook finds that address, or the carrier finds the flag.
        fence(SeqCst);
        let bodies = in_heap(store);
        let mut ledger = store.ledger.lock();
        bodies.into_iter().for_each(|body| ledger.mark_stored(body));
    }

    pub(super) fn lower(&self, store: &Store) {
        if store.config.code_roots.is_some() {
            // Relaxed: by now the cycle has marked every body whose address anybody has.
            self.0.store(false, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn note(&self, store: &Store, address: CodeAddr) {
        plant!(ForgetStoredAddress => return);
        // Pairs with the fence in `mark_heap`.
        fence(SeqCst);
        if self.0.load(Relaxed) {
            mark(store, address);
        }
    }
}

#[cold]
fn mark(store: &Store, address: CodeAddr) {
    if store.memory.ensure_not_forked().is_ok() {
        // First, so that an interrupt finds the address on this thread for as long as a sweep can run.
        let mut ledger = store.ledger.lock();
        store.index.lookup(address).inspect(|found| ledger.mark_stored(found.body));
    }
}

/// The bodies that the hook reports now.
pub(super) fn in_heap(store: &Store) -> BTreeSet<BodyId> {
    let mut bodies = BTreeSet::new();
    if let Some(hook) = &store.config.code_roots {
        hook(&mut |address| bodies.extend(store.index.lookup(address).map(|found| found.body)));
    }
    bodies
}
