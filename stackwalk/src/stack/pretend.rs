//! A stack that never runs, whose words a unit test writes.

use super::Slot;
use crate::addr::{StackAddr, StackBounds, WORD};
use std::cell::Cell;

pub(crate) struct Pretend {
    pub(crate) slot: Slot,
    pub(crate) words: Vec<Cell<usize>>,
}

impl Pretend {
    /// Each word begins as its own index.
    pub(crate) fn new(len: usize) -> Self {
        let this = Self { slot: Slot::new(0), words: (0..len).map(Cell::new).collect() };
        this.slot.bounds.set(StackBounds { low: this.at(0), high: this.at(len) });
        this
    }

    pub(crate) fn at(&self, index: usize) -> StackAddr {
        StackAddr(self.words.as_ptr().expose_provenance() + index * WORD)
    }

    pub(crate) fn write(&self, index: usize, words: &[usize]) {
        self.words[index..].iter().zip(words).for_each(|(place, &word)| place.set(word));
    }

    /// Makes the three words at `index` the youngest anchor.
    pub(crate) fn push_anchor(&self, index: usize, fp: usize, word: usize) {
        self.write(index, &[self.slot.anchor().0, fp, word]);
        self.slot.youngest_anchor.set(std::ptr::with_exposed_provenance(self.at(index).0));
    }

    /// Leaves it at `index`, with a copy of two words.
    pub(crate) fn leave_with_copy(&self, index: usize) {
        // SAFETY: the slot and the words are ours.
        unsafe { self.slot.leave_with_copy(self.at(index), self.at(index)..self.at(index + 2)) };
    }
}
