//! The heap references that bodies embed.

use super::Roots;
use crate::body::BodySlot;
use crate::code::{CodeCache, Region};
use crate::error::Error;
use crate::ledger::Place;
use crate::patch::DataWord;
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Default)]
pub(super) struct HeapWords(BTreeSet<Place>);

impl HeapWords {
    pub(super) fn forget(&mut self, slot: BodySlot) {
        self.0.extract_if((slot, 0)..=(slot, u32::MAX), |_| true).for_each(drop);
    }
}

impl Region {
    /// Declares a [data word](Self::data_word) that holds a heap reference, for
    /// [`heap_words`](crate::CodeCache::heap_words) to list once it is published. So write its value and publish it
    /// as a running carrier, with no safepoint in between: `reserve` is one.
    pub fn heap_word(&mut self, offset: usize) -> Result<DataWord, Error> {
        let word = self.data_word(offset)?;
        self.core
            .store
            .features
            .get::<Roots>()
            .words
            .lock()
            .0
            .insert((word.body.slot, word.offset));
        Ok(word)
    }
}

impl CodeCache {
    /// The [heap references](Region::heap_word) in every body that may yet run, retired ones too, with their values.
    /// Change them with [`patches`](Self::patches). Both work while a scan has the carriers stopped.
    pub fn heap_words(&self) -> Result<Vec<(DataWord, u64)>, Error> {
        let store = &self.core.store;
        store.memory.ensure_not_forked()?;
        let (words, ledger) = (store.features.get::<Roots>().words.lock(), store.ledger.lock());
        let published = words.0.iter().filter(|(slot, _)| ledger.body(*slot).life.is_published());
        let read = |&(slot, offset): &Place| {
            let word = std::ptr::with_exposed_provenance::<AtomicU64>(
                ledger.start(slot).0 + offset as usize,
            );
            // SAFETY: it is an aligned word of a body that has not been condemned.
            (DataWord { body: ledger.body(slot).id, offset }, unsafe { &*word }.load(Relaxed))
        };
        Ok(published.map(read).collect())
    }
}
