//! From an address to its body, with no lock and no allocation, so that a signal handler can ask.
//!
//! Each granule of code names the slot of the last body that lay there, and each slot has a record
//! that never moves. A reader checks the record's serial before and after, as with a sequence lock,
//! and then that the address is in its range. So a free only has to clear the serial. An address outside the cache's
//! memory gets its slot from a list instead.
//!
//! These atomics are std's even under loom. They live in mapped memory, and the protocol relies
//! only on the entry's store to publish them.

use super::growing::Growing;
use super::outside::Outside;
use crate::body::{BodyId, BodySlot, CacheId, Location};
use crate::error::Error;
use crate::extent::GRANULE;
use crate::sites::Sites;
use crate::symbol::Symbol;
use crate::sys::ZeroedWords;
use crossbeam_epoch::{Atomic, Collector, Owned, Shared};
use stackwalk::CodeAddr;
use stackwalk::sync::scaled;
use std::num::NonZeroU64;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, fence};
use std::sync::{Arc, OnceLock};

const RECORDS_PER_CHUNK: usize = scaled(1024, 8);

#[derive(Default)]
struct Record {
    /// Zero while the slot has no published body.
    serial: AtomicU64,
    offset: AtomicUsize,
    len: AtomicUsize,
    tag: AtomicU64,
    symbol: Atomic<Arc<Symbol>>,
    /// The body's attachments own it. Relaxed: only whoever has a frame of the body, or runs the cycle, follows it.
    sites: AtomicPtr<Sites>,
    /// Whether its address has been stored in the heap. Relaxed: the thread that sets it keeps the body until its next
    /// answer to a walk, which orders it.
    was_stored: AtomicBool,
}

impl Drop for Record {
    fn drop(&mut self) {
        // SAFETY: `&mut self` shows that no reader is left.
        drop(unsafe { std::mem::take(&mut self.symbol).try_into_owned() });
    }
}

pub(crate) struct Index {
    cache: CacheId,
    code: Range<CodeAddr>,
    /// One slot number for each granule.
    granules: ZeroedWords,
    /// Shared with the walks that ask it about words.
    pub(crate) outside: Arc<Outside>,
    records: Box<[OnceLock<Box<[Record]>>]>,
    /// Foreign bodies take no granules, so there may be more slots than `records` has room for.
    more_records: Growing<Record>,
    /// Keeps a symbol readable while its body is being freed. It is private so that other users of
    /// crossbeam cannot delay it.
    collector: Collector,
}

impl Index {
    pub(crate) fn new(cache: CacheId, code: Range<CodeAddr>) -> Result<Self, Error> {
        let granules = (code.end.0 - code.start.0).div_ceil(GRANULE);
        Ok(Self {
            cache,
            code,
            granules: ZeroedWords::new(granules)?,
            // An evacuated body keeps its slot, beside that of its pads.
            records: (0..(2 * granules).div_ceil(RECORDS_PER_CHUNK))
                .map(|_| OnceLock::new())
                .collect(),
            outside: Arc::default(),
            more_records: Growing::default(),
            collector: Collector::new(),
        })
    }

    #[inline]
    fn record(&self, slot: BodySlot) -> Option<&Record> {
        let slot = slot.0 as usize;
        match self.records.get(slot / RECORDS_PER_CHUNK) {
            Some(chunk) => chunk.get()?.get(slot % RECORDS_PER_CHUNK),
            None => self.more_records.get(slot - self.records.len() * RECORDS_PER_CHUNK),
        }
    }

    /// The caller holds the ledger's lock, so no fork finds this half done.
    #[inline]
    pub(crate) fn make_room_for(&self, slot: BodySlot) {
        let slot = slot.0 as usize;
        match self.records.get(slot / RECORDS_PER_CHUNK) {
            Some(chunk) => {
                _ = chunk
                    .get_or_init(|| (0..RECORDS_PER_CHUNK).map(|_| Record::default()).collect())
            }
            None => {
                _ = self.more_records.get_or_make(slot - self.records.len() * RECORDS_PER_CHUNK)
            }
        }
    }

    /// The caller owns the body's slot and extent, and keeps `sites` until the body is removed.
    pub(crate) fn insert(
        &self,
        location: Location,
        symbol: Option<Arc<Symbol>>,
        sites: Option<&Sites>,
    ) {
        let Location { body, start, len, tag } = location;
        let record = self.record(body.slot).expect("room was made for it");
        let offset = start.0.wrapping_sub(self.code.start.0);
        // Pairs with the fence in `locate`: a reader that sees a new field sees the old serial gone.
        fence(Release);
        record.offset.store(offset, Relaxed);
        record.len.store(len, Relaxed);
        record.tag.store(tag, Relaxed);
        record.was_stored.store(false, Relaxed);
        record
            .sites
            .store(sites.map_or(ptr::null_mut(), |it| ptr::from_ref(it).cast_mut()), Relaxed);
        if let Some(symbol) = symbol {
            // Pairs with the Acquire in `symbol`.
            record.symbol.store(Owned::new(symbol), Release);
        }
        // Pairs with the Acquire in `locate`, which then sees the fields above.
        record.serial.store(body.serial(), Release);
        if !self.code.contains(&start) {
            return;
        }
        for granule in &self.granules.get()[offset / GRANULE..=(offset + len) / GRANULE] {
            // Relaxed: a granule is only a hint of which record to check.
            granule.store(body.slot.0, Relaxed);
        }
    }

    pub(crate) fn remove(&self, bodies: impl Iterator<Item = BodySlot>) {
        let mut handle = None;
        for record in bodies.filter_map(|slot| self.record(slot)) {
            // The ledger's lock orders this before the fence of the slot's next `insert`.
            record.serial.store(0, Relaxed);
            if record.has_symbol() {
                let guard = handle.get_or_insert_with(|| self.collector.register()).pin();
                // Acquire, paired with the Release in `insert`: we may be the one to drop it.
                let symbol = record.symbol.swap(Shared::null(), AcqRel, &guard);
                // SAFETY: it is unlinked, and every reader pins this same collector.
                unsafe { guard.defer_destroy(symbol) };
            }
        }
        // Garbage is dropped two epochs later, and nobody else may come by to advance them.
        for handle in std::iter::repeat_n(&handle, 3).flatten() {
            handle.pin().flush();
        }
    }

    /// The body that `pc` lies in or just past.
    #[inline]
    pub(crate) fn lookup(&self, pc: CodeAddr) -> Option<Location> {
        self.lookup_inside(pc).or_else(|| self.touching_outside(pc).next())
    }

    /// The foreign body that `pc` lies in, and then the one that it lies just past.
    pub(crate) fn touching_outside(&self, pc: CodeAddr) -> impl Iterator<Item = Location> {
        let found = self.outside.touching(pc.0).filter_map(|slot| self.locate(slot));
        found.filter(move |it| pc.0.wrapping_sub(it.start.0) <= it.len)
    }

    /// As `lookup`, but only in the cache's own memory.
    #[inline]
    pub(crate) fn lookup_inside(&self, pc: CodeAddr) -> Option<Location> {
        let granule = self.granules.get().get(pc.0.wrapping_sub(self.code.start.0) / GRANULE)?;
        let location = self.locate(BodySlot(granule.load(Relaxed)))?;
        (pc.0.wrapping_sub(location.start.0) <= location.len).then_some(location)
    }

    /// Notes that `pc` has been stored in the heap, if it is a body's.
    #[inline]
    pub(crate) fn note_stored(&self, pc: CodeAddr) {
        let record = self.lookup(pc).and_then(|it| self.record(it.body.slot));
        // Tested first, so that threads which store the same address do not contend for its record.
        if let Some(record) = record.filter(|it| !it.was_stored.load(Relaxed)) {
            record.was_stored.store(true, Relaxed);
        }
    }

    /// Whether that has been noted of the body in `slot`, since this was last asked.
    pub(crate) fn take_stored(&self, slot: BodySlot) -> bool {
        self.record(slot).is_some_and(|it| it.was_stored.swap(false, Relaxed))
    }

    /// The published body in `slot`.
    #[inline]
    pub(crate) fn locate(&self, slot: BodySlot) -> Option<Location> {
        let record = self.record(slot)?;
        // Pairs with the Release in `insert`.
        let serial = NonZeroU64::new(record.serial.load(Acquire))?;
        let location = Location {
            body: BodyId { serial, slot, cache: self.cache },
            start: CodeAddr(self.code.start.0.wrapping_add(record.offset.load(Relaxed))),
            len: record.len.load(Relaxed),
            tag: record.tag.load(Relaxed),
        };
        // Pairs with the fence in `insert`.
        fence(Acquire);
        (record.serial.load(Relaxed) == serial.get()).then_some(location)
    }

    /// # Safety
    /// The body in `slot` has been looked up, and is not freed while the result is in use.
    #[inline]
    pub(crate) unsafe fn sites(&self, slot: BodySlot) -> Option<&Sites> {
        // SAFETY: the lookup has shown us what `insert` stored, which lives as long as the body.
        unsafe { self.record(slot)?.sites.load(Relaxed).as_ref() }
    }

    pub(crate) fn symbol(&self, body: BodyId) -> Option<Arc<Symbol>> {
        let record = self
            .record(body.slot)
            .filter(|record| body.cache == self.cache && record.has_symbol())?;
        let handle = self.collector.register();
        let guard = handle.pin();
        // Pairs with the Release in `insert`. If it is the next body's, we then see a new serial.
        let symbol = record.symbol.load(Acquire, &guard);
        // SAFETY: `remove` defers its destruction past our guard.
        let symbol = unsafe { symbol.as_ref() }?;
        (record.serial.load(Relaxed) == body.serial()).then(|| symbol.clone())
    }
}

impl Record {
    fn has_symbol(&self) -> bool {
        // SAFETY: the pointer is only compared with null.
        !self.symbol.load(Relaxed, unsafe { crossbeam_epoch::unprotected() }).is_null()
    }
}
