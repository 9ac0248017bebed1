//! References between bodies and a collector's heap.

use super::Ledger;
use crate::body::{BodyId, BodySlot};
use stackwalk::CodeAddr;

impl Ledger {
    pub(crate) fn add_heap_word(&mut self, slot: BodySlot, offset: u32) {
        self.heap_words.insert((slot, offset));
    }

    #[inline]
    pub(super) fn forget_heap_words(&mut self, slot: BodySlot) {
        if !self.heap_words.is_empty() {
            self.heap_words.extract_if((slot, 0)..=(slot, u32::MAX), |_| true).for_each(drop);
        }
    }

    /// Those of published bodies, each with its offset and its address.
    pub(crate) fn heap_words(&self) -> impl Iterator<Item = (BodyId, u32, CodeAddr)> {
        let published = self.heap_words.iter().filter(|(slot, _)| self.body(*slot).entry.is_some());
        published.map(|&(slot, offset)| {
            (self.body(slot).id, offset, CodeAddr(self.start(slot).0 + offset as usize))
        })
    }

    /// The heap has the address of this body, which so counts for the present cycle (rule 22).
    pub(crate) fn mark_stored(&mut self, id: BodyId) {
        if self.find(id).is_ok() {
            self.mark_used(id.slot);
        }
    }
}
