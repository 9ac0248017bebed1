//! The ledger, whose methods are the steps of a body's life.
//!
//! ```text
//!  reserve           install          retire, evict           condemn            erase
//! --------> Reserved -------> Current -------------> Retired --------> Condemned ------>
//! ```
//!
//! One lock guards it. That lock is never held across a handshake, an observer or an embedder's
//! destructor (rule 7), so a running carrier may wait for it. Pinning and condemning both happen
//! under it, so one of them wins outright (rule 5).

use super::cell::EntryState;
use super::condemn::unreached;
use super::no_body;
use super::recency::{Recency, Warmth};
use super::record::{Attachment, BodyRecord, CycleNumber, Life};
use crate::body::{BodyId, BodySlot, CacheId};
use crate::error::Error;
use crate::space::{Allocator, Extent, GRANULE, Pages};
use crate::stats::Stats;
use crate::symbol::Symbol;
use crate::sys;
use crate::sys::CodeMemory;
use stackwalk::CodeAddr;
use stackwalk::sync::Mutex;
use std::collections::BTreeSet;
use std::mem;
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) struct Ledger {
    cache: CacheId,
    /// The address of offset zero.
    base: CodeAddr,
    bodies: Vec<Option<BodyRecord>>,
    vacant: Vec<BodySlot>,
    next_serial: NonZeroU64,
    /// Retired bodies that may have lost their last holder. A cycle looks at no others, so the ones
    /// that are still held cost it nothing.
    suspects: Vec<BodyId>,
    /// The last cycle to have begun.
    cycle: CycleNumber,
    /// Bytes retired since then.
    newly_retired: usize,
    /// Which bodies call through which entries, the entry's address standing for it.
    cell_users: BTreeSet<(usize, BodySlot)>,
    capacity: usize,
    allocator: Allocator,
    pages: Pages,
    recency: Recency,
    stats: Stats,
}

/// Questions.
impl Ledger {
    /// Code starts here. The address of the memory itself lies about in many a frame, and would
    /// keep a body at offset zero alive through every conservative walk.
    pub(crate) const FIRST_OFFSET: usize = GRANULE;

    pub(crate) fn new(cache: CacheId, base: CodeAddr, capacity: usize) -> Arc<Mutex<Self>> {
        let capacity = capacity - capacity % GRANULE;
        let ledger = Arc::new(Mutex::new(Self {
            cache,
            base,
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
        }));
        Self::make_known(&ledger);
        ledger
    }

    /// Once in each process, so that a call which finds no body can name its entry.
    pub(crate) fn make_known(ledger: &Arc<Mutex<Self>>) {
        no_body::watch(ledger);
    }

    /// The pages that may hold code.
    pub(crate) fn resident(&self) -> impl Iterator<Item = Range<usize>> {
        self.pages.resident()
    }

    pub(crate) fn stats(&self) -> Stats {
        Stats { resident_bytes: self.pages.resident_bytes(), ..self.stats }
    }

    /// Whether `threshold` bytes have been retired since the last cycle began.
    pub(crate) fn is_due(&self, threshold: Option<usize>) -> bool {
        threshold.is_some_and(|bytes| self.newly_retired >= bytes.max(1))
    }

    pub(crate) fn current(&self, entry: &EntryState) -> Option<BodyId> {
        entry.current().map(|slot| self.body(slot).id)
    }

    pub(crate) fn extent(&self, slot: BodySlot) -> Extent {
        self.body(slot).extent
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = BodyId> {
        self.bodies.iter().flatten().map(|body| body.id)
    }

    /// Each retired body, with how many pins it has.
    pub(crate) fn retired(&self) -> impl Iterator<Item = (BodyId, usize)> {
        let retired =
            self.bodies.iter().flatten().filter(|body| matches!(body.life, Life::Retired { .. }));
        retired.map(|body| (body.id, body.pins))
    }

    /// Each direct call, as its caller and its callee.
    pub(crate) fn edges(&self) -> impl Iterator<Item = (BodyId, BodyId)> {
        let bodies = self.bodies.iter().flatten();
        bodies.flat_map(|caller| caller.callees.iter().map(|&slot| (caller.id, self.body(slot).id)))
    }

    /// The entries that bodies have or call through, some more than once.
    pub(super) fn entries(&self) -> impl Iterator<Item = &Arc<EntryState>> {
        self.bodies.iter().flatten().flat_map(|body| body.entry.iter().chain(&body.calls_through))
    }

    fn body(&self, slot: BodySlot) -> &BodyRecord {
        self.bodies[slot.0 as usize].as_ref().expect("a held body has not been freed")
    }

    fn body_mut(&mut self, slot: BodySlot) -> &mut BodyRecord {
        self.bodies[slot.0 as usize].as_mut().expect("a held body has not been freed")
    }

    /// The record of `id`, unless that body is freed or condemned.
    fn find(&mut self, id: BodyId) -> Result<&mut BodyRecord, Error> {
        let record = self.bodies.get_mut(id.slot.0 as usize).and_then(Option::as_mut);
        record.filter(|body| body.id == id && body.life != Life::Condemned).ok_or(Error::Freed(id))
    }

    fn start(&self, slot: BodySlot) -> CodeAddr {
        CodeAddr(self.base.0 + self.extent(slot).offset)
    }

    fn entry_of(&self, slot: BodySlot) -> &EntryState {
        self.body(slot).entry.as_deref().expect("a current body has an entry")
    }

    fn free_bytes(&self) -> usize {
        self.capacity - self.stats.used_bytes
    }
}

/// A body that is reserved, and then current.
impl Ledger {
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

    /// Gives back all but the first `size` bytes of a reserved body's extent.
    pub(crate) fn shrink(&mut self, slot: BodySlot, size: usize) -> Extent {
        let whole = self.extent(slot);
        let (kept, rest) = (
            Extent { size, ..whole },
            Extent { offset: whole.offset + size, size: whole.size - size },
        );
        self.body_mut(slot).extent = kept;
        self.pages.occupy(kept);
        self.pages.vacate(whole);
        self.allocator.free(rest);
        self.stats.used_bytes -= rest.size;
        kept
    }

    /// Gives up a body that was never published.
    pub(crate) fn cancel(&mut self, id: BodyId, memory: &CodeMemory) {
        self.cut_edges(id.slot);
        match self.body(id.slot).callers {
            0 => _ = self.erase(&[id], memory, &mut Vec::new()),
            // Another body still names this slot.
            _ => self.leave_to_cycles(id.slot),
        }
    }

    /// Gives the address to call.
    pub(crate) fn add_edge(&mut self, caller: BodySlot, callee: BodyId) -> Result<CodeAddr, Error> {
        self.find(callee)?.callers += 1;
        self.body_mut(caller).callees.push(callee.slot);
        Ok(self.start(callee.slot))
    }

    pub(crate) fn add_cell_user(&mut self, user: BodySlot, entry: &Arc<EntryState>) {
        if self.cell_users.insert((Arc::as_ptr(entry).addr(), user)) {
            self.body_mut(user).calls_through.push(entry.clone());
        }
        self.expect_machine_calls(entry);
    }

    /// Makes a reserved body the one that `entry` leads to, and retires the one before.
    pub(crate) fn install(
        &mut self,
        slot: BodySlot,
        entry: &Arc<EntryState>,
        data: Vec<Attachment>,
        symbol: Option<&Symbol>,
    ) {
        symbol.inspect(|symbol| entry.set_name(&symbol.name));
        let previous = entry.current();
        let body = self.body_mut(slot);
        (body.life, body.entry, body.attachments) = (Life::Current, Some(entry.clone()), data);
        self.warm(entry, slot);
        entry.count_version(1);
        self.stats.installed += 1;
        previous.inspect(|&previous| self.mark_retired(previous));
        // Only here, and not on revival: code that fits must settle, however much of it is hot.
        while let Some(slot) = self.recency.next_to_cool(self.free_bytes()) {
            self.rank(slot, Some(Warmth::Cold));
            self.entry_of(slot).lead_to_fallback(Some(slot));
        }
    }

    /// Keeps the cell from ever holding zero, unless the embedder has asked for that.
    pub(crate) fn expect_machine_calls(&mut self, entry: &EntryState) {
        if !entry.has_fallback.load(Relaxed) {
            self.set_fallback(entry, no_body::address());
        }
    }

    pub(crate) fn set_fallback(&mut self, entry: &EntryState, fallback: CodeAddr) {
        entry.set_fallback(fallback);
        let Some(slot) = entry.current() else { return entry.lead_to_fallback(None) };
        match (self.body(slot).rank.map(|rank| rank.warmth), entry.is_evictable()) {
            (Some(Warmth::Cold), true) => entry.lead_to_fallback(Some(slot)),
            (Some(Warmth::Warm), true) => {}
            _ => self.warm(entry, slot),
        }
    }

    pub(crate) fn set_evictable(&mut self, entry: &EntryState, evictable: bool) {
        entry.evictable.store(evictable, Relaxed);
        self.revive(entry);
    }

    /// Points the cell at the current body again, if there is one.
    pub(crate) fn revive(&mut self, entry: &EntryState) -> Option<CodeAddr> {
        self.warm(entry, entry.current()?);
        // Loaded, or the compiler could keep only an offset past the lock, which no interrupt finds.
        Some(entry.word())
    }

    fn warm(&mut self, entry: &EntryState, slot: BodySlot) {
        self.rank(slot, entry.is_evictable().then_some(Warmth::Warm));
        entry.lead_to(slot, self.start(slot));
    }

    /// Moves a body to the back of a queue for eviction, or out of both.
    fn rank(&mut self, slot: BodySlot, warmth: Option<Warmth>) {
        let size = self.extent(slot).size;
        self.body(slot).rank.inspect(|&rank| self.recency.remove(rank, size));
        self.body_mut(slot).rank = warmth.map(|warmth| self.recency.push(slot, size, warmth));
    }
}

/// Retiring.
impl Ledger {
    /// Unlinks a body from its entry, if it is current there.
    pub(crate) fn retire(&mut self, id: BodyId) -> bool {
        let is_current = self.find(id).is_ok_and(|body| body.life == Life::Current);
        let may_go = is_current && !self.entry_of(id.slot).permanent;
        may_go.then(|| self.unlink(id.slot)).is_some()
    }

    /// Retires the body of an entry whose last handle has gone. Nothing can change the cell again, so
    /// it is left leading there, and each call through it becomes a direct call.
    pub(crate) fn close_entry(&mut self, entry: &Arc<EntryState>) {
        let Some(body) = self.current(entry) else { return };
        let key = Arc::as_ptr(entry).addr();
        let users = self.cell_users.range((key, BodySlot(0))..=(key, BodySlot(u32::MAX)));
        let users: Vec<_> = users.map(|&(_, user)| user).collect();
        if users.is_empty() {
            return self.unlink(body.slot);
        }
        // It may be cold.
        self.warm(entry, body.slot);
        for user in users {
            self.add_edge(user, body).expect("it is current");
        }
        self.mark_retired(body.slot);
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
            self.unlink(slot);
            self.stats.evicted += 1;
        }
        self.recency.bytes() < before
    }

    fn unlink(&mut self, slot: BodySlot) {
        self.entry_of(slot).lead_to_fallback(None);
        self.mark_retired(slot);
    }

    fn mark_retired(&mut self, slot: BodySlot) {
        self.stats.retired += 1;
        self.leave_to_cycles(slot);
    }

    fn leave_to_cycles(&mut self, slot: BodySlot) {
        self.rank(slot, None);
        self.body_mut(slot).life = Life::Retired { after: self.cycle };
        self.newly_retired += self.extent(slot).size;
        self.suspect(slot);
    }
}

/// Holders. Each makes a suspect as it lets go. One whose address a carrier may have taken meanwhile, as from
/// a pin, also marks the body used in this cycle (rule 5).
impl Ledger {
    /// Gives the body's offset, and the address of its entry.
    pub(crate) fn pin(&mut self, id: BodyId) -> Result<(usize, usize), Error> {
        let body = self.find(id)?;
        // Its life would not tell: a dropped region counts as retired while a caller names it.
        let entry = Arc::as_ptr(body.entry.as_ref().ok_or(Error::Unpublished(id))?).addr();
        body.pins += 1;
        Ok((body.extent.offset, entry))
    }

    pub(crate) fn unpin(&mut self, slot: BodySlot) {
        self.body_mut(slot).pins -= 1;
        stackwalk::plant!(ForgetReleasedPin => return self.suspect(slot));
        // A stack that this cycle has walked already may have entered the body under the pin.
        self.mark_used(slot);
    }

    pub(crate) fn add_summary(&mut self, bodies: &[BodySlot]) {
        bodies.iter().for_each(|&slot| self.body_mut(slot).summaries += 1);
    }

    pub(crate) fn drop_summary(&mut self, bodies: &[BodySlot]) {
        for &slot in bodies {
            self.body_mut(slot).summaries -= 1;
            self.suspect(slot);
        }
    }

    /// Keeps a body through the present cycle.
    pub(crate) fn mark_used(&mut self, slot: BodySlot) {
        self.body_mut(slot).used_in = self.cycle;
        self.suspect(slot);
    }

    /// Drops the calls that a body makes.
    fn cut_edges(&mut self, slot: BodySlot) {
        for entry in mem::take(&mut self.body_mut(slot).calls_through) {
            self.cell_users.remove(&(Arc::as_ptr(&entry).addr(), slot));
        }
        for callee in mem::take(&mut self.body_mut(slot).callees) {
            self.body_mut(callee).callers -= 1;
            self.suspect(callee);
        }
    }

    /// Asks the next sweep to look at a body, if it is retired and nothing will ask later.
    fn suspect(&mut self, slot: BodySlot) {
        let body = self.body_mut(slot);
        if matches!(body.life, Life::Retired { .. }) && !body.is_held() && !body.suspected {
            body.suspected = true;
            let id = body.id;
            self.suspects.push(id);
        }
    }
}

/// A cycle.
impl Ledger {
    /// Makes candidates of the bodies retired so far.
    pub(crate) fn begin_cycle(&mut self) -> CycleNumber {
        (self.cycle.0, self.newly_retired) = (self.cycle.0 + 1, 0);
        self.cycle
    }

    pub(crate) fn take_suspects(&mut self) -> Vec<BodyId> {
        mem::take(&mut self.suspects)
    }

    /// Condemns and gives the dead among `suspects` and the bodies that they call. Every stack has
    /// been accounted for in the present cycle.
    ///
    /// Suspects may be taken a few at a time: one that is saved by a caller still to be examined is
    /// gathered again with that caller.
    pub(crate) fn condemn(&mut self, suspects: &[BodyId]) -> Vec<BodyId> {
        let (mut dead, mut linked, cycle) = (Vec::new(), Vec::new(), self.cycle);
        for &id in suspects {
            let Ok(body) = self.find(id) else { continue };
            body.suspected = false;
            if !body.is_unrooted(cycle) {
                // Too young, or in use only for now: the next cycle looks again.
                self.suspect(id.slot);
            } else if body.callers == 0 && body.callees.is_empty() {
                dead.push(id);
            } else {
                linked.push(id.slot);
            }
        }
        dead.extend(
            unreached(linked, cycle, |slot| self.body(slot)).map(|slot| self.body(slot).id),
        );
        dead.iter().for_each(|id| self.body_mut(id.slot).life = Life::Condemned);
        dead.iter().for_each(|id| self.cut_edges(id.slot));
        dead
    }

    /// Forgets bodies that have no edges left, and makes their extents free. Gives how many had been
    /// published. The caller drops their `data` once it holds no lock.
    pub(crate) fn erase(
        &mut self,
        dead: &[BodyId],
        memory: &CodeMemory,
        data: &mut Vec<Attachment>,
    ) -> usize {
        let before = self.stats.freed;
        for BodyId { slot, .. } in dead {
            let body = self.bodies[slot.0 as usize].take().expect("a body is erased once");
            self.vacant.push(*slot);
            self.allocator.free(body.extent);
            self.pages.vacate(body.extent);
            self.stats.used_bytes -= body.extent.size;
            self.stats.freed += u64::from(body.entry.inspect(|it| it.count_version(-1)).is_some());
            data.extend(body.attachments);
        }
        // SAFETY: no extent touches them, and none can be reserved while the ledger is borrowed.
        if self.pages.trim(|pages| unsafe { memory.release(pages.range()) }.is_ok()) {
            memory.dump_only(self.resident());
        }
        (self.stats.freed - before) as usize
    }

    pub(crate) fn end_cycle(&mut self, stacks_walked: usize, summarised_stacks: usize) {
        self.stats.cycles += 1;
        self.stats.stacks_walked += stacks_walked as u64;
        self.stats.summarised_stacks = summarised_stacks;
    }

    pub(crate) fn fail_cycle(&mut self) {
        self.stats.failed_cycles += 1;
    }
}
