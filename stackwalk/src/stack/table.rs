//! The slots of a registry, and a two-level bitmap of the dirty ones.
//!
//! A slot's bit mirrors the `DIRTY` flag of its word, and only the slot's owner changes either. So
//! the set never outgrows the table (rule 9), and a walk that is abandoned has nothing to put back.

use super::segment::{SLOTS_PER_LEAF, SLOTS_PER_SEGMENT, SlotSet};
use super::slot::{Claim, ClaimGuard, Slot};
use super::word::StackWord;
use crate::addr::StackAddr;
use crate::error::{Error, corrupt};
use crate::id::MAX_STACKS;
use crate::sync::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::sync::{AtomicU64, AtomicUsize, Mutex, scaled};
use std::sync::OnceLock;
use std::time::Instant;

const LEAVES_PER_CHUNK: usize = scaled(64, 2);
const SLOTS_PER_CHUNK: usize = SLOTS_PER_LEAF * LEAVES_PER_CHUNK;
const MAX_CHUNKS: usize = MAX_STACKS / SLOTS_PER_CHUNK;

#[repr(C, align(64))]
struct Chunk {
    /// One bit for each dirty slot.
    leaves: [AtomicU64; LEAVES_PER_CHUNK],
    slots: Vec<Slot>,
}

impl Chunk {
    fn new(first_slot: usize) -> Result<Box<Self>, Error> {
        let mut slots = Vec::new();
        slots
            .try_reserve_exact(SLOTS_PER_CHUNK)
            .map_err(|error| Error::Os { call: "malloc", cause: error.into() })?;
        slots.extend((first_slot..first_slot + SLOTS_PER_CHUNK).map(Slot::new));
        Ok(Box::new(Self { slots, leaves: std::array::from_fn(|_| AtomicU64::new(0)) }))
    }
}

/// Slots never move, and are freed only with the table.
pub(crate) struct StackTable {
    chunks: Box<[OnceLock<Box<Chunk>>]>,
    /// For each chunk, one bit for each leaf that may be non-zero. Kept apart from the chunks so
    /// that a million clean stacks are passed over in 2 KiB of reads.
    roots: Box<[AtomicU64]>,
    /// How many slots have ever been handed out. Written under the `free` lock.
    len: AtomicUsize,
    free: Mutex<Vec<u32>>,
    /// Told since when, after a stack's holder has had to wait for a walker.
    waited: fn(&Self, Instant),
}

impl StackTable {
    pub(crate) fn new(waited: fn(&Self, Instant)) -> Self {
        Self {
            waited,
            chunks: (0..MAX_CHUNKS).map(|_| OnceLock::new()).collect(),
            roots: (0..MAX_CHUNKS).map(|_| AtomicU64::new(0)).collect(),
            len: AtomicUsize::new(0),
            free: Mutex::new(Vec::new()),
        }
    }

    pub(crate) fn allocate(&self) -> Result<&Slot, Error> {
        let mut free = self.free.lock();
        if let Some(index) = free.pop() {
            return Ok(self.slot(index as usize));
        }
        let index = self.len.load(Relaxed);
        let chunk = self.chunks.get(index / SLOTS_PER_CHUNK).ok_or(Error::TooManyStacks)?;
        if chunk.get().is_none() {
            let fresh = Chunk::new(index)?;
            chunk.get_or_init(|| fresh);
        }
        // Pairs with the Acquire in `len`: a walker that counts this slot finds its chunk.
        self.len.store(index + 1, Release);
        Ok(self.slot(index))
    }

    /// Keeps other threads from allocating or releasing a slot.
    pub(crate) fn freeze(&self) -> impl Sized {
        self.free.lock()
    }

    pub(crate) fn release(&self, slot: &Slot) {
        self.free.lock().push(slot.own_word().id().slot() as u32);
    }

    /// Claims a stack whose handle the caller holds, so that nobody else can have mounted it.
    pub(crate) fn claim_own<'a>(&self, slot: &'a Slot) -> ClaimGuard<'a> {
        let mut began = None;
        let claim = slot.claim(|| _ = began.get_or_insert_with(Instant::now));
        began.inspect(|&began| (self.waited)(self, began));
        match claim {
            Claim::Won(guard) => guard,
            Claim::Mounted(id) => corrupt(format_args!("{id} is still mounted")),
        }
    }

    /// Whether `addr` is on one of the stacks, or on one that has gone. It is a hint, and reads every slot.
    pub(crate) fn seems_to_have(&self, addr: StackAddr) -> bool {
        (0..self.len()).any(|index| self.slot(index).glimpse_bounds().contains(addr))
    }

    pub(crate) fn len(&self) -> usize {
        // Pairs with the Release in `allocate`.
        self.len.load(Acquire)
    }

    #[inline]
    pub(crate) fn slot(&self, index: usize) -> &Slot {
        &self.chunk(index).slots[index % SLOTS_PER_CHUNK]
    }

    #[inline]
    fn chunk(&self, index: usize) -> &Chunk {
        self.chunks[index / SLOTS_PER_CHUNK].get().expect("a slot in use has a chunk")
    }

    /// The leaf that covers slot `index`, and that leaf's bit in its root.
    fn leaf(&self, index: usize) -> (&AtomicU64, u64) {
        let leaf = index % SLOTS_PER_CHUNK / SLOTS_PER_LEAF;
        (&self.chunk(index).leaves[leaf], 1 << leaf)
    }

    /// Puts a stack that the caller owns in the dirty set, and gives the word to publish.
    #[inline]
    pub(crate) fn mark_dirty(&self, word: StackWord) -> StackWord {
        crate::plant!(TrustStaleSummary => if word.has_frames() { return word });
        if !word.is_dirty() {
            self.set_bit(word.id().slot());
        }
        word.dirtied()
    }

    #[cold]
    fn set_bit(&self, index: usize) {
        let (leaf, leaf_bit) = self.leaf(index);
        // A walker that must see this bit has first had our answer to its handshake.
        leaf.fetch_or(1 << (index % SLOTS_PER_LEAF), Relaxed);
        // Done even if the leaf was non-zero: whoever made it so may not have got this far yet.
        // Pairs with the AcqRel in `retract_if_empty`, which then sees the bit above.
        self.roots[index / SLOTS_PER_CHUNK].fetch_or(leaf_bit, Release);
    }

    /// Takes a stack that the caller has claimed out of the dirty set. Only the walker that has taken
    /// its segment calls this, so none that has yet to take it sees a root bit that is withdrawn for a moment.
    pub(crate) fn mark_clean(&self, word: StackWord) -> StackWord {
        let index = word.id().slot();
        let others = !(1 << (index % SLOTS_PER_LEAF));
        // The claim orders this against the next `set_bit` of the same slot.
        if self.leaf(index).0.fetch_and(others, Relaxed) & others == 0 {
            self.retract_if_empty(index);
        }
        word.cleaned()
    }

    /// The dirty slots of a segment that has some in use.
    pub(crate) fn dirty_in(&self, segment: usize) -> SlotSet {
        // Relaxed: as in `next_dirty`.
        let first = segment * SLOTS_PER_SEGMENT;
        SlotSet(std::array::from_fn(|leaf| {
            self.leaf(first + leaf * SLOTS_PER_LEAF).0.load(Relaxed)
        }))
    }

    /// The first dirty slot in `from..end`, for the open walk.
    pub(crate) fn next_dirty(&self, mut from: usize, end: usize) -> Option<usize> {
        while from < end {
            let chunk = from / SLOTS_PER_CHUNK;
            let first_leaf = from % SLOTS_PER_CHUNK / SLOTS_PER_LEAF;
            // Relaxed, here and below: the handshakes have published every bit that matters.
            let leaves = self.roots[chunk].load(Relaxed) >> first_leaf;
            if leaves == 0 {
                from = (chunk + 1) * SLOTS_PER_CHUNK;
            } else if leaves & 1 == 0 {
                from = (from / SLOTS_PER_LEAF + leaves.trailing_zeros() as usize) * SLOTS_PER_LEAF;
            } else {
                match self.leaf(from).0.load(Relaxed) >> (from % SLOTS_PER_LEAF) {
                    0 => from = (from / SLOTS_PER_LEAF + 1) * SLOTS_PER_LEAF,
                    rest => {
                        return Some(from + rest.trailing_zeros() as usize).filter(|&i| i < end);
                    }
                }
            }
        }
        None
    }

    /// Clears the root bit of the leaf that covers slot `index`, unless that leaf is in use again.
    fn retract_if_empty(&self, index: usize) {
        let (leaf, leaf_bit) = self.leaf(index);
        let root = &self.roots[index / SLOTS_PER_CHUNK];
        // Pairs with the Release in `set_bit`: either its root bit lands after this, or we see its
        // leaf bit.
        root.fetch_and(!leaf_bit, AcqRel);
        if leaf.load(Relaxed) != 0 {
            root.fetch_or(leaf_bit, Relaxed);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    #[test]
    fn dirty_set_agrees_with_a_plain_set() {
        const SLOTS: usize = 3 * SLOTS_PER_CHUNK + 5;
        let table = StackTable::new(|_, _| ());
        for index in 0..SLOTS {
            assert_eq!(table.allocate().unwrap().own_word().id().slot(), index);
        }

        let mut random = fastrand::Rng::with_seed(1);
        let mut model = BTreeSet::new();
        for _ in 0..200 {
            for _ in 0..random.usize(..40) {
                let index = random.usize(..SLOTS);
                table.mark_dirty(StackWord::unused(index));
                model.insert(index);
            }
            let found: Vec<_> = std::iter::successors(table.next_dirty(0, SLOTS), |&index| {
                table.next_dirty(index + 1, SLOTS)
            })
            .collect();
            assert_eq!(found, Vec::from_iter(model.iter().copied()));
            for index in found.into_iter().filter(|_| random.bool()) {
                table.mark_clean(StackWord::unused(index));
                model.remove(&index);
            }
            let leaves = BTreeSet::from_iter(model.iter().map(|index| index / SLOTS_PER_LEAF));
            let root_bits = table.roots.iter().map(|root| root.load(Relaxed).count_ones());
            assert_eq!(
                root_bits.sum::<u32>() as usize,
                leaves.len(),
                "an empty leaf costs nothing"
            );
        }
    }

    #[test]
    fn search_for_a_dirty_slot_stops_short_of_its_end() {
        let table = StackTable::new(|_, _| ());
        table.allocate().unwrap();
        table.mark_dirty(StackWord::unused(5));
        assert_eq!([5, 6].map(|end| table.next_dirty(0, end)), [None, Some(5)]);
        assert_eq!(table.next_dirty(MAX_STACKS, MAX_STACKS), None);
    }

    #[test]
    fn chunk_is_made_only_for_its_first_slot() {
        let table = StackTable::new(|_, _| ());
        (0..3).for_each(|_| _ = table.allocate().unwrap());
        assert_eq!(table.chunks.iter().filter(|it| it.get().is_some()).count(), 1);
    }
}
