//! The heap references that bodies embed.

use super::Roots;
use crate::body::BodySlot;
use crate::code::{CodeCache, Region};
use crate::error::Error;
use crate::ledger::Place;
use crate::patch::DataWord;
use crate::store::Store;
use stackwalk::CodeAddr;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// They change only by patches, so their values can be kept in order.
#[derive(Default)]
pub(super) struct HeapWords {
    /// With the value that each is listed under, once its body is being published.
    by_place: BTreeMap<Place, Option<u64>>,
    by_value: BTreeSet<(u64, Place)>,
}

pub(super) fn places_in(slot: BodySlot) -> RangeInclusive<Place> {
    (slot, 0)..=(slot, u32::MAX)
}

impl HeapWords {
    /// Lists those among `places` under their present values. Their body has been written, and lies at `start`.
    pub(super) fn read(&mut self, places: RangeInclusive<Place>, start: impl Fn() -> CodeAddr) {
        for (&place, listed) in self.by_place.range_mut(places) {
            let word = std::ptr::with_exposed_provenance::<AtomicU64>(start().0 + place.1 as usize);
            // SAFETY: it is an aligned word of a body, which is not freed while it is listed.
            let value = unsafe { &*word }.load(Relaxed);
            listed.replace(value).inspect(|&old| _ = self.by_value.remove(&(old, place)));
            self.by_value.insert((value, place));
        }
    }

    pub(super) fn forget(&mut self, slot: BodySlot) {
        for (place, value) in self.by_place.extract_if(places_in(slot), |_, _| true) {
            value.inspect(|&value| _ = self.by_value.remove(&(value, place)));
        }
    }
}

impl Region {
    /// Declares a [data word](Self::data_word) that holds a heap reference, for
    /// [`heap_words`](crate::CodeCache::heap_words) to list once it is published. So write its value and publish it
    /// as a running carrier, with no safepoint in between: `reserve` is one.
    pub fn heap_word(&mut self, offset: usize) -> Result<DataWord, Error> {
        let word = self.data_word(offset)?;
        let words = &self.core.store.features.get::<Roots>().words;
        words.lock().by_place.insert((word.body.slot, word.offset), None);
        Ok(word)
    }
}

impl CodeCache {
    /// The [heap references](Region::heap_word) in every body that may yet run, retired ones too, with their values.
    /// Change them with [`patches`](Self::patches). Both work while a scan has the carriers stopped.
    ///
    /// A compacting collector lists them only once for both its passes, since a cycle may reclaim a body between those. A
    /// word that leads to a closure which has its own body's address keeps both for ever. To collect those, trace a word
    /// only once you have reached its body.
    pub fn heap_words(&self) -> Result<Vec<(DataWord, u64)>, Error> {
        let words = self.core.store.features.get::<Roots>().words.lock();
        let listed = words.by_place.iter().filter_map(|(&place, &value)| Some((value?, place)));
        Ok(published(&self.core.store, listed))
    }

    /// Those of the [`heap_words`](Self::heap_words) whose values lie in one of the ranges of `heap`, such as a nursery's.
    /// It takes no time for the others. As for [`ScanOptions::heap`](super::ScanOptions::heap), values are compared as
    /// they lie.
    pub fn heap_words_in(&self, heap: &[Range<usize>]) -> Result<Vec<(DataWord, u64)>, Error> {
        let words = self.core.store.features.get::<Roots>().words.lock();
        let first = |value: usize| (value as u64, (BodySlot(0), 0));
        let ranges = heap.iter().filter(|range| !range.is_empty());
        // The ranges may overlap.
        let listed = BTreeSet::from_iter(
            ranges.flat_map(|it| words.by_value.range(first(it.start)..first(it.end))),
        );
        Ok(published(&self.core.store, listed.into_iter().copied()))
    }
}

fn published(store: &Store, words: impl Iterator<Item = (u64, Place)>) -> Vec<(DataWord, u64)> {
    let ledger = store.ledger.lock();
    let found = words.filter_map(|(value, (slot, offset))| {
        let body = ledger.body(slot);
        body.life.is_published().then_some((DataWord { body: body.id, offset }, value))
    });
    found.collect()
}
