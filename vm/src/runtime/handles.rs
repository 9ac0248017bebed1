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

use crate::bytecode::FunctionId;
use crate::limits;

const INDEX_BITS: u32 = 26;
const KIND_SHIFT: u32 = 60;
const _: () = assert!(limits::CHANNELS <= 1 << INDEX_BITS);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Function = 1,
    Channel = 2,
    Continuation = 3,
}

impl Kind {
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

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Function => "function",
            Self::Channel => "channel",
            Self::Continuation => "continuation",
        })
    }
}

/// Displays a value that looks like a handle as its kind and number, and any other as it is.
pub(crate) struct Shown(pub(crate) i64);

impl fmt::Display for Shown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kinds = [Kind::Function, Kind::Channel, Kind::Continuation];
        match kinds.into_iter().find_map(|kind| Some((kind, kind.index(self.0)?))) {
            Some((kind, index)) => write!(f, "{kind} {}", index + 1),
            None => self.0.fmt(f),
        }
    }
}

impl FunctionId {
    pub(crate) fn handle(self) -> i64 {
        Kind::Function.first_handle(self.0 as usize)
    }
}

/// Handles move between a carrier's free list and the shared one this many at a time.
const BATCH: usize = 64;

/// A cache line of its own, since neighbours belong to different carriers.
#[repr(align(64))]
struct Slot<T>(T);

/// Each `T` checks the handles presented to it against the one that it was last opened with.
pub(crate) struct Table<T> {
    kind: Kind,
    limit: usize,
    slots: boxcar::Vec<Slot<T>>,
    /// Unused handles, by carrier number. Only that carrier takes the lock.
    local: Box<[CachePadded<Mutex<Vec<i64>>>]>,
    shared: Mutex<Vec<i64>>,
}

impl<T> Table<T> {
    pub(crate) fn new(kind: Kind, limit: usize, carriers: usize) -> Self {
        let local = (0..carriers).map(|_| CachePadded::default()).collect();
        Self { kind, limit, slots: boxcar::Vec::new(), local, shared: Mutex::default() }
    }

    #[inline]
    pub(crate) fn get(&self, handle: i64) -> Option<&T> {
        self.slots.get(self.kind.index(handle)?).map(|slot| &slot.0)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        self.slots.iter().map(|(index, slot)| (index, &slot.0))
    }

    /// An unused handle and its slot, or `None` at the limit.
    pub(crate) fn allocate(&self, carrier: usize, vacant: impl FnOnce() -> T) -> Option<(i64, &T)> {
        let mut local = self.local[carrier].lock();
        if local.is_empty() {
            let mut shared = self.shared.lock();
            if shared.is_empty() && self.slots.count() < self.limit {
                shared.push(self.kind.first_handle(self.slots.push(Slot(vacant()))));
            }
            let rest = shared.len().saturating_sub(BATCH);
            local.extend(shared.drain(rest..));
        }
        let handle = local.pop()?;
        Some((handle, self.get(handle)?))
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
        let table = Table::new(Kind::Channel, 2 * BATCH, 2);
        let mut seen = std::collections::HashSet::new();
        for _ in 0..100 * BATCH {
            let (handle, ()) = table.allocate(0, || ()).expect("freed slots come back");
            assert!(seen.insert(handle), "a handle is never given out twice");
            table.release(1, handle);
        }
    }

    #[test]
    fn full_table_refuses() {
        let table = Table::new(Kind::Channel, 1, 1);
        assert!(table.allocate(0, || ()).is_some());
        assert!(table.allocate(0, || ()).is_none());
    }

    #[test]
    fn last_generation_wraps_without_changing_kind_or_index() {
        let first = Kind::Channel.first_handle(5);
        let last = first | ((1 << KIND_SHIFT) - (1 << INDEX_BITS));
        assert_eq!(Kind::Channel.next_generation(last), first);
    }
}
