//! The ledger: every body, its life, and what holds it.
//!
//! One lock guards it. That lock is never held across a handshake, an observer or an embedder's
//! destructor (rule 7), so a running carrier may wait for it. Pinning and condemning both happen
//! under it, so one of them wins outright (rule 5).

use super::recency::{Recency, Warmth};
use super::record::{Attachment, BodyId, BodyRecord, BodySlot, CacheId, CycleNumber, Life};
use crate::code::EntryState;
use crate::error::Error;
use crate::space::{Allocator, Extent, GRANULE, Pages};
use crate::stats::Stats;
use crate::sys;
use crate::sys::CodeMemory;
use stackwalk::CodeAddr;
use std::collections::BTreeSet;
use std::num::NonZeroU64;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

pub(crate) struct Ledger {
    cache: CacheId,
    bodies: Vec<Option<BodyRecord>>,
    vacant: Vec<BodySlot>,
    next_serial: NonZeroU64,
    /// Retired bodies that may have lost their last holder. A cycle looks at no others, so the ones
    /// that are still held cost it nothing.
    pub(crate) suspects: Vec<BodyId>,
    /// The last cycle to have begun.
    pub(crate) cycle: CycleNumber,
    /// Bytes retired since then.
    pub(crate) newly_retired: usize,
    /// Which bodies call through which entries, the entry's address standing for it.
    cell_users: BTreeSet<(usize, BodySlot)>,
    capacity: usize,
    allocator: Allocator,
    pages: Pages,
    recency: Recency,
    pub(crate) stats: Stats,
}

impl Index<BodySlot> for Ledger {
    type Output = BodyRecord;

    fn index(&self, slot: BodySlot) -> &BodyRecord {
        self.bodies[slot.0 as usize].as_ref().expect("a held body has not been freed")
    }
}

impl IndexMut<BodySlot> for Ledger {
    fn index_mut(&mut self, slot: BodySlot) -> &mut BodyRecord {
        self.bodies[slot.0 as usize].as_mut().expect("a held body has not been freed")
    }
}

impl Ledger {
    /// Code starts here. The address of the memory itself lies about in many a frame, and would
    /// keep a body at offset zero alive through every conservative walk.
    pub(crate) const FIRST_OFFSET: usize = GRANULE;

    pub(crate) fn new(cache: CacheId, capacity: usize) -> Self {
        let capacity = capacity - capacity % GRANULE;
        Self {
            cache,
            bodies: Vec::new(),
            vacant: Vec::new(),
            next_serial: NonZeroU64::MIN,
            suspects: Vec::new(),
            cycle: CycleNumber::default(),
            newly_retired: 0,
            cell_users: BTreeSet::new(),
            capacity,
            allocator: Allocator::new(Extent { offset: Self::FIRST_OFFSET, size: capacity }),
            pages: Pages::new(sys::page_size()),
            recency: Recency::default(),
            stats: Stats::default(),
        }
    }

    pub(crate) fn stats(&self) -> Stats {
        Stats { resident_bytes: self.pages.resident_bytes(), ..self.stats }
    }

    pub(crate) fn bodies(&self) -> impl Iterator<Item = &BodyRecord> {
        self.bodies.iter().flatten()
    }

    /// The record of `id`, unless that body is freed or condemned.
    pub(crate) fn find(&mut self, id: BodyId) -> Result<&mut BodyRecord, Error> {
        let record = self.bodies.get_mut(id.slot.0 as usize).and_then(Option::as_mut);
        record.filter(|body| body.id == id && body.life != Life::Condemned).ok_or(Error::Freed(id))
    }

    pub(crate) fn reserve(&mut self, size: usize, align: usize) -> Option<(BodyId, Extent)> {
        let extent = self.allocator.allocate(size, align)?;
        self.pages.occupy(extent);
        self.stats.used_bytes += size;
        self.stats.peak_bytes = self.stats.peak_bytes.max(self.stats.used_bytes);
        let slot = self.vacant.pop().unwrap_or_else(|| {
            self.bodies.push(None);
            BodySlot(self.bodies.len() as u32 - 1)
        });
        let id = BodyId { serial: self.next_serial, slot, cache: self.cache };
        self.next_serial = self.next_serial.saturating_add(1);
        self.bodies[slot.0 as usize] = Some(BodyRecord::reserved(id, extent));
        Some((id, extent))
    }

    /// Makes a reserved body the one that `entry` leads to, and retires the one before.
    pub(crate) fn install(&mut self, slot: BodySlot, entry: &Arc<EntryState>, start: CodeAddr) {
        let previous = entry.current();
        entry.lead_to(slot, start);
        entry.count_version(1);
        (self[slot].life, self[slot].entry) = (Life::Current, Some(entry.clone()));
        self.stats.installed += 1;
        if let Some(previous) = previous {
            self.mark_retired(previous);
        }
        if entry.is_evictable() {
            self.rank(slot, Some(Warmth::Warm));
        }
        // Only here, and not on revival: code that fits must settle, however much of it is hot.
        while let Some(slot) = self.recency.next_to_cool(self.free_bytes()) {
            self.rank(slot, Some(Warmth::Cold));
            self.entry_of(slot).lead_to_fallback(Some(slot));
        }
    }

    /// Unlinks a current body from its entry.
    pub(crate) fn retire(&mut self, slot: BodySlot) {
        self.entry_of(slot).lead_to_fallback(None);
        self.mark_retired(slot);
    }

    fn mark_retired(&mut self, slot: BodySlot) {
        self.stats.retired += 1;
        self.abandon(slot);
    }

    /// Leaves a body that no entry leads to for later cycles to free.
    pub(crate) fn abandon(&mut self, slot: BodySlot) {
        self.rank(slot, None);
        self[slot].life = Life::Retired { after: self.cycle };
        self.newly_retired += self[slot].extent.size;
        self.suspect(slot);
    }

    /// Asks the next sweep to look at a body, if it is retired and nothing will ask later.
    pub(crate) fn suspect(&mut self, slot: BodySlot) {
        let body = &mut self[slot];
        if matches!(body.life, Life::Retired { .. }) && !body.is_held() && !body.suspected {
            body.suspected = true;
            let id = body.id;
            self.suspects.push(id);
        }
    }

    /// Keeps a body through the present cycle.
    pub(crate) fn mark_used(&mut self, slot: BodySlot) {
        self[slot].used_in = self.cycle;
        self.suspect(slot);
    }

    pub(crate) fn add_edge(&mut self, caller: BodySlot, callee: BodySlot) {
        self[callee].callers += 1;
        self[caller].callees.push(callee);
    }

    pub(crate) fn add_cell_user(&mut self, user: BodySlot, entry: &Arc<EntryState>) {
        if self.cell_users.insert((Arc::as_ptr(entry).addr(), user)) {
            self[user].calls_through.push(entry.clone());
        }
    }

    /// Retires the body of an entry whose last handle has gone. Nothing can change the cell again, so
    /// it is left leading there, and each call through it becomes a direct call.
    pub(crate) fn close_entry(&mut self, entry: &Arc<EntryState>, memory: &CodeMemory) {
        let Some(body) = entry.current() else { return };
        let key = Arc::as_ptr(entry).addr();
        let users = self.cell_users.range((key, BodySlot(0))..=(key, BodySlot(u32::MAX)));
        let users: Vec<_> = users.map(|&(_, user)| user).collect();
        if users.is_empty() {
            return self.retire(body);
        }
        // It may be cold.
        entry.lead_to(body, memory.address(self[body].extent.offset));
        for user in users {
            self.add_edge(user, body);
        }
        self.mark_retired(body);
    }

    /// Drops the calls that a body makes.
    pub(crate) fn cut_edges(&mut self, slot: BodySlot) {
        for entry in std::mem::take(&mut self[slot].calls_through) {
            self.cell_users.remove(&(Arc::as_ptr(&entry).addr(), slot));
        }
        for callee in std::mem::take(&mut self[slot].callees) {
            self[callee].callers -= 1;
            self.suspect(callee);
        }
    }

    /// Forgets a body that has no edges left, and makes its extent free. The caller drops the result
    /// once it holds no lock.
    #[must_use]
    pub(crate) fn erase(&mut self, slot: BodySlot) -> Vec<Attachment> {
        let body = self.bodies[slot.0 as usize].take().expect("a body is erased once");
        self.vacant.push(slot);
        self.allocator.free(body.extent);
        self.pages.vacate(body.extent);
        self.stats.used_bytes -= body.extent.size;
        if let Some(entry) = body.entry {
            entry.count_version(-1);
            self.stats.freed += 1;
        }
        body.attachments
    }

    pub(crate) fn release_empty_pages(&mut self, memory: &CodeMemory) {
        // SAFETY: no extent touches them, and none can be reserved while the ledger is borrowed.
        self.pages.trim(|pages| unsafe { memory.release(pages) }.is_ok());
    }

    fn entry_of(&self, slot: BodySlot) -> &EntryState {
        self[slot].entry.as_deref().expect("a current body has an entry")
    }

    fn free_bytes(&self) -> usize {
        self.capacity - self.stats.used_bytes
    }

    /// Moves a body to the back of a queue for eviction, or out of both.
    pub(crate) fn rank(&mut self, slot: BodySlot, warmth: Option<Warmth>) {
        let size = self[slot].extent.size;
        if let Some(rank) = self[slot].rank {
            self.recency.remove(rank, size);
        }
        self[slot].rank = warmth.map(|warmth| self.recency.push(slot, size, warmth));
    }

    /// Retires the coldest bodies to make room for `size` bytes, and says whether there were any. It
    /// takes an eighth of the cache at a time, to pay for the cycle that follows; and nothing if
    /// even all of them would not be enough.
    pub(crate) fn evict(&mut self, size: usize) -> bool {
        let before = self.recency.bytes();
        if size > before + self.free_bytes() {
            return false;
        }
        let goal = size.max((before + self.free_bytes()) / 8);
        while before - self.recency.bytes() < goal
            && let Some(slot) = self.recency.next_to_evict()
        {
            self.retire(slot);
            self.stats.evicted += 1;
        }
        self.recency.bytes() < before
    }
}
