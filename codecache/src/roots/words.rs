//! The heap references that bodies embed.

use crate::code::Region;
use crate::error::Error;
use crate::patch::DataWord;
use crate::store::Store;

impl Region {
    /// Declares a [data word](Self::data_word) that holds a heap reference, for
    /// [`heap_words`](crate::CodeCache::heap_words) to list once it is published. So write its value and publish it
    /// as a running carrier, with no safepoint in between: `reserve` is one.
    pub fn heap_word(&mut self, offset: usize) -> Result<DataWord, Error> {
        self.core.store.memory.ensure_not_forked()?;
        let word = self.data_word(offset)?;
        self.core.store.ledger.lock().add_heap_word(word.body.slot, word.offset);
        Ok(word)
    }
}

pub(crate) fn heap_words(store: &Store) -> Result<Vec<(DataWord, u64)>, Error> {
    store.memory.ensure_not_forked()?;
    let ledger = store.ledger.lock();
    let words = ledger.heap_words().map(|(body, offset, address)| {
        // SAFETY: it is an aligned word of a body, which is changed or condemned only under this lock.
        (DataWord { body, offset }, unsafe {
            std::ptr::with_exposed_provenance::<u64>(address.0).read()
        })
    });
    Ok(words.collect())
}
