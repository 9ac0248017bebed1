//! From an address to its body, with no lock and no allocation, so that a signal handler can ask.
//!
//! Each granule of code names the slot of the last body that lay there, and each slot has a record
//! that never moves. A reader checks the record's serial before and after, as with a sequence lock,
//! and then that the address is in its range. So a free only has to clear the serial. An address outside the cache's
//! memory gets its slot from a list instead.
//!
//! These atomics are std's even under loom. They live in mapped memory, and the protocol relies
//! only on the entry's store to publish them.
//!
//! Symbols are freed through crossbeam-epoch, which never decides the life of code.

use super::growing::{Growing, Row};
use super::outside::Outside;
use crate::body::{BodyId, BodySlot, CacheId, Location};
use crate::error::Error;
use crate::extent::GRANULE;
use crate::sites::Sites;
use crate::symbol::Symbol;
use crate::sys::{self, ZeroedWords};
use crossbeam_epoch::{Atomic, Collector, Owned, Shared};
use stackwalk::CodeAddr;
use stackwalk::internal::prefetch;
use std::num::NonZeroU64;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize, fence};

/// All that most bodies have.
struct Record {
    /// Zero while the slot has no published body.
    serial: AtomicU64,
    /// The two flags below. Unless the body has details, its length is in the lower bits, and its offset in the low half.
    summary: AtomicU64,
}

/// The body's address has been stored in the heap. Relaxed: the thread that sets it keeps the body until its next answer
/// to a walk, which orders it.
const WAS_STORED: u64 = 1 << 63;
const HAS_DETAILS: u64 = 1 << 62;
const LEN_BITS: u32 = 30;

/// Those of a body that is foreign, or has a tag, a symbol or sites.
struct Details {
    offset: AtomicUsize,
    len: AtomicUsize,
    tag: AtomicU64,
    symbol: Atomic<Arc<Symbol>>,
    /// The body's attachments own it. Relaxed: only whoever has a frame of the body, or runs the cycle, follows it.
    sites: AtomicPtr<Sites>,
}

// SAFETY: it is made of numbers.
unsafe impl Row for Record {}
// SAFETY: it is made of numbers, and of pointers that may be null.
unsafe impl Row for Details {}

pub(crate) struct Index {
    cache: CacheId,
    code: Range<CodeAddr>,
    /// One slot number for each granule.
    granules: ZeroedWords,
    /// Shared with the walks that ask it about words.
    pub(crate) outside: Arc<Outside>,
    records: Growing<Record>,
    details: Growing<Details>,
    /// One more than the highest slot that has had details. Relaxed: it serves only the statistics, and the drop.
    detailed_slots: AtomicUsize,
    /// Keeps a symbol readable while its body is being freed. It is private so that other users of
    /// crossbeam cannot delay it.
    collector: Collector,
}

impl Index {
    /// How many pages of code share a page of the granules' slot numbers.
    pub(crate) const PAGES_PER_PAGE: usize = GRANULE / size_of::<u32>();

    pub(crate) fn new(cache: CacheId, code: Range<CodeAddr>) -> Result<Self, Error> {
        Ok(Self {
            cache,
            granules: ZeroedWords::new((code.end.0 - code.start.0).div_ceil(GRANULE))?,
            code,
            outside: Arc::default(),
            records: Growing::default(),
            details: Growing::default(),
            detailed_slots: AtomicUsize::new(0),
            collector: Collector::new(),
        })
    }

    /// The memory that it takes for so many slots, and so many bytes of code.
    pub(crate) fn bytes_for(&self, slots: usize, code: usize) -> usize {
        let detailed = slots.min(self.detailed_slots.load(Relaxed));
        slots * size_of::<Record>() + detailed * size_of::<Details>() + code / Self::PAGES_PER_PAGE
    }

    #[inline]
    fn record(&self, slot: BodySlot) -> Option<&Record> {
        self.records.get(slot.0 as usize)
    }

    /// They are those of the body in `slot` for as long as its serial stays.
    #[inline]
    fn details(&self, slot: BodySlot) -> Option<&Details> {
        let has_details = self.record(slot)?.summary.load(Relaxed) & HAS_DETAILS != 0;
        has_details.then(|| self.details.get(slot.0 as usize))?
    }

    /// The caller owns the body's slot and extent, and keeps `sites` until the body is removed.
    pub(crate) fn insert(
        &self,
        location: Location,
        symbol: Option<Arc<Symbol>>,
        sites: Option<&Sites>,
    ) {
        let Location { body, start, len, tag } = location;
        let (slot, is_inside) = (body.slot.0 as usize, self.code.contains(&start));
        let (record, offset) =
            (self.records.get_or_make(slot), start.0.wrapping_sub(self.code.start.0));
        // Pairs with the fence in `locate`: a reader that sees a new field sees the old serial gone.
        fence(Release);
        if is_inside && len >> LEN_BITS == 0 && tag == 0 && symbol.is_none() && sites.is_none() {
            record.summary.store((len as u64) << 32 | offset as u64, Relaxed);
        } else {
            let details = self.details.get_or_make(slot);
            if self.detailed_slots.load(Relaxed) <= slot {
                self.detailed_slots.fetch_max(slot + 1, Relaxed);
            }
            details.offset.store(offset, Relaxed);
            details.len.store(len, Relaxed);
            details.tag.store(tag, Relaxed);
            let sites = sites.map_or(ptr::null_mut(), |it| ptr::from_ref(it).cast_mut());
            details.sites.store(sites, Relaxed);
            if let Some(symbol) = symbol {
                // Pairs with the Acquire in `symbol`.
                details.symbol.store(Owned::new(symbol), Release);
            }
            record.summary.store(HAS_DETAILS, Relaxed);
        }
        // Pairs with the Acquire in `locate`, which then sees the fields above.
        record.serial.store(body.serial(), Release);
        if is_inside {
            for granule in &self.granules.get()[offset / GRANULE..=(offset + len) / GRANULE] {
                // Relaxed: a granule is only a hint of which record to check.
                granule.store(body.slot.0, Relaxed);
            }
        }
    }

    /// Starts to bring in what `insert` will write for a body that begins with `bytes`.
    #[inline]
    pub(crate) fn prefetch(&self, slot: BodySlot, bytes: Range<usize>) {
        let granule = |offset| self.granules.get().as_ptr().wrapping_add(offset / GRANULE).addr();
        let record = self.record(slot).map(|it| ptr::from_ref(it).addr());
        [granule(bytes.start), granule(bytes.end - 1)].into_iter().chain(record).for_each(prefetch);
    }

    /// Gives back the memory for a group of slots.
    ///
    /// # Safety
    /// None of them has a body, or gets one meanwhile.
    pub(crate) unsafe fn discard_slots(&self, group: usize) {
        // SAFETY: no serial or symbol is set there, so a reader finds no body, before or after.
        unsafe {
            self.records.discard(group);
            self.details.discard(group);
        }
    }

    /// Gives back the memory for the granules of these offsets.
    ///
    /// # Safety
    /// No extent touches them, or is reserved meanwhile.
    pub(crate) unsafe fn discard_granules(&self, bytes: Range<usize>) {
        let granules = self.granules.get();
        let end = granules.len().min(bytes.end / GRANULE);
        // SAFETY: they lead to no body, and a reader checks whatever slot it finds.
        unsafe { sys::discard(granules[end.min(bytes.start / GRANULE)..end].as_ptr_range()) };
    }

    pub(crate) fn remove(&self, bodies: impl Iterator<Item = BodySlot>) {
        let mut handle = None;
        for (slot, record) in bodies.filter_map(|slot| Some((slot, self.record(slot)?))) {
            // The ledger's lock orders this before the fence of the slot's next `insert`.
            record.serial.store(0, Relaxed);
            if let Some(details) = self.details(slot).filter(|it| it.has_symbol()) {
                let guard = handle.get_or_insert_with(|| self.collector.register()).pin();
                // Acquire, paired with the Release in `insert`: we may be the one to drop it.
                let symbol = details.symbol.swap(Shared::null(), AcqRel, &guard);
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

    /// The slot of the body that `pc` lies in, if any does. It spares a miss in the processor's cache to a caller that
    /// checks with the ledger anyway.
    #[inline]
    pub(crate) fn slot_at(&self, pc: CodeAddr) -> Option<BodySlot> {
        match self.granules.get().get(pc.0.wrapping_sub(self.code.start.0) / GRANULE) {
            Some(granule) => Some(BodySlot(granule.load(Relaxed))),
            None => self.outside.touching(pc.0).next(),
        }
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
        if let Some(record) = record.filter(|it| it.summary.load(Relaxed) & WAS_STORED == 0) {
            record.summary.fetch_or(WAS_STORED, Relaxed);
        }
    }

    /// Whether that has been noted of the body in `slot`, since this was last asked.
    pub(crate) fn take_stored(&self, slot: BodySlot) -> bool {
        self.record(slot)
            .is_some_and(|it| it.summary.fetch_and(!WAS_STORED, Relaxed) & WAS_STORED != 0)
    }

    /// The published body in `slot`.
    #[inline]
    pub(crate) fn locate(&self, slot: BodySlot) -> Option<Location> {
        let record = self.record(slot)?;
        // Pairs with the Release in `insert`.
        let serial = NonZeroU64::new(record.serial.load(Acquire))?;
        let summary = record.summary.load(Relaxed);
        let (offset, len, tag) = if summary & HAS_DETAILS == 0 {
            (summary as u32 as usize, (summary >> 32) as usize % (1 << LEN_BITS), 0)
        } else {
            let Details { offset, len, tag, .. } = self.details.get(slot.0 as usize)?;
            (offset.load(Relaxed), len.load(Relaxed), tag.load(Relaxed))
        };
        let start = CodeAddr(self.code.start.0.wrapping_add(offset));
        let location =
            Location { body: BodyId { serial, slot, cache: self.cache }, start, len, tag };
        // Pairs with the fence in `insert`.
        fence(Acquire);
        (record.serial.load(Relaxed) == serial.get()).then_some(location)
    }

    /// # Safety
    /// The body in `slot` has been looked up, and is not freed while the result is in use.
    #[inline]
    pub(crate) unsafe fn sites(&self, slot: BodySlot) -> Option<&Sites> {
        // SAFETY: the lookup has shown us what `insert` stored, which lives as long as the body.
        unsafe { self.details(slot)?.sites.load(Relaxed).as_ref() }
    }

    pub(crate) fn symbol(&self, body: BodyId) -> Option<Arc<Symbol>> {
        let record = self.record(body.slot).filter(|_| body.cache == self.cache)?;
        let details = self.details(body.slot).filter(|it| it.has_symbol())?;
        let handle = self.collector.register();
        let guard = handle.pin();
        // Pairs with the Release in `insert`. If it is the next body's, we then see a new serial.
        let symbol = details.symbol.load(Acquire, &guard);
        // SAFETY: `remove` defers its destruction past our guard.
        let symbol = unsafe { symbol.as_ref() }?;
        (record.serial.load(Relaxed) == body.serial()).then(|| symbol.clone())
    }
}

impl Drop for Index {
    fn drop(&mut self) {
        let slots = 0..*self.detailed_slots.get_mut();
        for details in slots.filter_map(|slot| self.details.get(slot)).filter(|it| it.has_symbol())
        {
            // SAFETY: `&mut self` shows that no reader is left.
            drop(unsafe { details.symbol.clone().into_owned() });
        }
    }
}

impl Details {
    fn has_symbol(&self) -> bool {
        // SAFETY: the pointer is only compared with null.
        !self.symbol.load(Relaxed, unsafe { crossbeam_epoch::unprotected() }).is_null()
    }
}
