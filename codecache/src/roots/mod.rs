//! For a runtime with a garbage collector: roots on stacks, references from code, and references to code.
//!
//! | to | use |
//! | --- | --- |
//! | scan the stacks | a [`Collector`] of the cache's [registry](crate::CodeCache::registry) |
//! | make that precise | [`Region::stack_map`](crate::Region::stack_map) and [`CodeCache::stack_maps`](crate::CodeCache::stack_maps) |
//! | free code in the same walk | [`CodeCache::reclaim_during`](crate::CodeCache::reclaim_during) |
//! | trace the references in code | [`Region::heap_word`](crate::Region::heap_word) and [`CodeCache::heap_words`](crate::CodeCache::heap_words), or [`heap_words_in`](crate::CodeCache::heap_words_in) a nursery |
//! | keep code that the heap refers to | [`Config::code_roots`](crate::Config::code_roots) and [`CodeCache::note_stored`](crate::CodeCache::note_stored) |
//!
//! `docs/collectors.md` is the manual.

mod collecting;
mod maps;
mod stored;
mod words;

pub use crate::config::CodeRoots;
pub use stackwalk::roots::*;
pub(crate) use stored::in_heap;

use crate::error::Error;
use crate::ledger::{Dead, Place};
use crate::store::{Feature, Locks, Store, Written};
use stackwalk::plant;
use stackwalk::sync::Mutex;

#[derive(Default)]
pub(crate) struct Roots {
    barrier: stored::StoreBarrier,
    /// Its lock comes before the ledger's, and keeps the bodies of its words from being freed.
    words: Mutex<words::HeapWords>,
}

impl Feature for Roots {
    fn publishing(&self, _: &Store, bodies: &[Written<'_>]) -> Result<(), Error> {
        for Written { location, .. } in bodies.iter().filter(|body| body.is_patchable) {
            self.words.lock().read(words::places_in(location.body.slot), || location.start);
        }
        Ok(())
    }

    fn patched(&self, store: &Store, places: &[Place]) {
        let (mut words, ledger) = (self.words.lock(), store.ledger.lock());
        for &place in places {
            words.read(place..=place, || ledger.start(place.0));
        }
    }

    fn marking_begins(&self, store: &Store) {
        plant!(AskTheHeapLate => return);
        self.barrier.mark_heap(store);
    }

    fn marking_ends(&self, store: &Store) {
        plant!(AskTheHeapLate => self.barrier.mark_heap(store));
        self.barrier.lower(store);
    }

    fn freeing(&self, _: &Store, dead: &[Dead]) {
        let mut words = self.words.lock();
        dead.iter().for_each(|it| words.forget(it.id.slot));
    }

    fn freeze(&self) -> Box<dyn Locks + '_> {
        Box::new(self.words.lock())
    }
}
