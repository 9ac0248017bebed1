//! Integers that name functions, channels and continuations, and the tables behind the last two.
//!
//! ```text
//!  63      60 59            26 25      0
//! |   kind   |   generation   |  index  |
//! ```
//!
//! No kind is 0, so a small integer names nothing. A slot is never deallocated while the machine
//! lives, only given a new generation, so a stale handle leads to a valid object that refuses it.

use std::fmt;

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

use crate::limits;
use crate::program::FunctionId;

const INDEX_BITS: u32 = 26;
const KIND_SHIFT: u32 = 60;
const _: () = assert!(limits::CHANNELS <= 1 << INDEX_BITS);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HandleKind {
    Function = 1,
    Channel = 2,
    Continuation = 3,
}

impl HandleKind {
    fn first_handle(self, index: usize) -> i64 {
        (self as i64) << KIND_SHIFT | index as i64
    }

    /// The slot that `handle` leads to, if it is of this kind.
    #[inline]
    pub(crate) fn index(self, handle: i64) -> Option<usize> {
        (handle >> KIND_SHIFT == self as i64).then_some(handle as usize % (1 << INDEX_BITS))
    }

    fn next_generation(self, handle: i64) -> i64 {
        self.first_handle((handle as usize + (1 << INDEX_BITS)) % (1 << KIND_SHIFT))
    }
}

impl fmt::Display for HandleKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Function => "function",
            Self::Channel => "channel",
            Self::Continuation => "continuation",
        })
    }
}

/// Displays a value that looks like a handle as its kind and number, and any other as it is.
pub(crate) struct DisplayValue(pub(crate) i64);

impl fmt::Display for DisplayValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kinds = [HandleKind::Function, HandleKind::Channel, HandleKind::Continuation];
        match kinds.into_iter().find_map(|kind| Some((kind, kind.index(self.0)?))) {
            Some((kind, index)) => write!(f, "{kind} {}", index + 1),
            None => self.0.fmt(f),
        }
    }
}

impl FunctionId {
    pub(crate) fn handle(self) -> i64 {
        HandleKind::Function.first_handle(self.0 as usize)
    }
}

/// Slots are made, and handles move between a carrier's free list and the shared one, this many at
/// a time. So neighbours in memory mostly belong to one carrier.
const BATCH: usize = 64;

/// Each `T` checks the handles presented to it against the one that it was last opened with.
pub(crate) struct Table<T> {
    kind: HandleKind,
    limit: usize,
    batches: boxcar::Vec<Box<[T; BATCH]>>,
    /// Unused handles, by carrier number. Only that carrier takes the lock.
    local: Box<[CachePadded<Mutex<Vec<i64>>>]>,
    shared: CachePadded<Mutex<Vec<i64>>>,
}

impl<T> Table<T> {
    pub(crate) fn new(kind: HandleKind, limit: usize, carriers: usize) -> Self {
        let local = (0..carriers).map(|_| CachePadded::default()).collect();
        Self { kind, limit, batches: boxcar::Vec::new(), local, shared: CachePadded::default() }
    }

    #[inline]
    pub(crate) fn get(&self, handle: i64) -> Option<&T> {
        let index = self.kind.index(handle)?;
        Some(&self.batches.get(index / BATCH)?[index % BATCH])
    }

    /// Every slot, vacant or not, with its index.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        self.batches.iter().flat_map(|(batch, slots)| (batch * BATCH..).zip(slots.iter()))
    }

    /// An unused handle and its slot, or `None` at the limit.
    pub(crate) fn allocate(&self, carrier: usize, vacant: impl Fn() -> T) -> Option<(i64, &T)> {
        let mut local = self.local[carrier].lock();
        if local.is_empty() {
            self.refill(&mut local, vacant);
        }
        let handle = local.pop()?;
        Some((handle, self.get(handle)?))
    }

    #[cold]
    fn refill(&self, local: &mut Vec<i64>, vacant: impl Fn() -> T) {
        let mut shared = self.shared.lock();
        if let Some(rest) = shared.len().checked_sub(BATCH) {
            local.extend(shared.drain(rest..));
        } else if self.batches.count() * BATCH < self.limit {
            let first = BATCH * self.batches.push(Box::new(std::array::from_fn(|_| vacant())));
            local.extend((first..first + BATCH).rev().map(|index| self.kind.first_handle(index)));
        }
    }

    /// Offers the slot for reuse. It must already refuse `handle`.
    pub(crate) fn release(&self, carrier: usize, handle: i64) {
        let mut local = self.local[carrier].lock();
        local.push(self.kind.next_generation(handle));
        if local.len() == 2 * BATCH {
            self.shared.lock().extend(local.drain(..BATCH));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_freed_on_one_carrier_are_reused_on_another() {
        let table = Table::new(HandleKind::Channel, 2 * BATCH, 2);
        let mut seen = std::collections::HashSet::new();
        for _ in 0..100 * BATCH {
            let (handle, ()) = table.allocate(0, || ()).expect("freed slots come back");
            assert!(seen.insert(handle), "a handle is never given out twice");
            table.release(1, handle);
        }
    }

    #[test]
    fn full_table_refuses() {
        let table = Table::new(HandleKind::Channel, BATCH, 1);
        assert_eq!(std::iter::from_fn(|| table.allocate(0, || ())).count(), BATCH);
    }

    #[test]
    fn last_generation_wraps_without_changing_kind_or_index() {
        let first = HandleKind::Channel.first_handle(5);
        let last = first | ((1 << KIND_SHIFT) - (1 << INDEX_BITS));
        assert_eq!(HandleKind::Channel.next_generation(last), first);
    }
}
