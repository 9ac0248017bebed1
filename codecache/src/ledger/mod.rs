//! The ledger, whose methods are the steps of a body's life.
//!
//! ```text
//!  reserve           install          retire, evict           condemn            erase
//! --------> Reserved -------> Current -------------> Retired --------> Condemned ------>
//!                                      invalidate                          \-> Evacuated -->
//! ```
//!
//! One lock guards it. That lock is never held across a handshake, an observer or an embedder's
//! destructor (rule 7), so a running carrier may wait for it. Pinning and condemning both happen
//! under it, so one of them wins outright (rule 5).

mod eviction;
mod heap;
mod invalidation;
mod links;
mod versions;

pub(crate) use links::Lead;

use self::links::Links;
use super::cell::EntryState;
use super::condemn::unreached;
use super::no_body;
use super::recency::{Recency, Warmth};
use super::record::{Attachment, BodyRecord, CycleNumber, Life, SiteData, Use};
use crate::body::{BodyId, BodySlot, CacheId};
use crate::config::Config;
use crate::error::Error;
use crate::space::{Allocator, Extent, Layout, Pages};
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
    links: Links,
    /// The data words that hold heap references, by body and offset.
    heap_words: BTreeSet<(BodySlot, u32)>,
    /// Invalidated bodies that have not been freed.
    invalidated: BTreeSet<BodyId>,
    evicts_parked: bool,
    layout: Layout,
    allocator: Allocator,
    pad_allocator: Allocator,
    retired_bytes: usize,
    pages: Pages,
    recency: Recency,
    stats: Stats,
}

/// Questions.
impl Ledger {
    pub(crate) fn new(cache: CacheId, base: CodeAddr, config: &Config) -> Arc<Mutex<Self>> {
        let layout = Layout::of(config);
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
            links: Links::default(),
            heap_words: BTreeSet::new(),
            invalidated: BTreeSet::new(),
            evicts_parked: config.evict_parked,
            layout,
            allocator: Allocator::new(layout.code),
            pad_allocator: Allocator::new(layout.pads),
            retired_bytes: 0,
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
        retired.filter(|body| !self.is_pads(body.extent)).map(|body| (body.id, body.pins))
    }

    /// Each direct call, as its caller and its callee.
    pub(crate) fn edges(&self) -> impl Iterator<Item = (BodyId, BodyId)> {
        let bodies = self.bodies.iter().flatten();
        bodies.flat_map(|caller| caller.callees.keys().map(|&slot| (caller.id, self.body(slot).id)))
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
        let is_gone = |body: &BodyRecord| matches!(body.life, Life::Condemned | Life::Evacuated);
        record.filter(|body| body.id == id && !is_gone(body)).ok_or(Error::Freed(id))
    }

    /// The same, for a new way into the body. Neither an invalidated one nor its pads can have any.
    fn find_callable(&mut self, id: BodyId) -> Result<&mut BodyRecord, Error> {
        self.find(id).ok().filter(|body| !body.is_invalidated).ok_or(Error::Freed(id))
    }

    fn is_pads(&self, extent: Extent) -> bool {
        extent.offset >= self.layout.pads.offset
    }

    fn start(&self, slot: BodySlot) -> CodeAddr {
        CodeAddr(self.base.0 + self.extent(slot).offset)
    }

    fn entry_of(&self, slot: BodySlot) -> &EntryState {
        self.body(slot).entry.as_deref().expect("a current body has an entry")
    }

    fn free_bytes(&self) -> usize {
        self.layout.code.size - self.stats.used_bytes
    }
}

/// A body that is reserved, and then current.
impl Ledger {
    pub(crate) fn reserve(&mut self, size: usize, align: usize) -> Option<(BodyId, Extent)> {
        let extent = self.allocator.allocate(size, align)?;
        self.stats.used_bytes += size;
        self.stats.peak_bytes = self.stats.peak_bytes.max(self.stats.used_bytes);
        Some((self.occupy(extent), extent))
    }

    fn occupy(&mut self, extent: Extent) -> BodyId {
        self.pages.occupy(extent);
        let slot = self.vacant.pop().unwrap_or_else(|| {
            self.bodies.push(None);
            BodySlot(self.bodies.len() as u32 - 1)
        });
        let id = BodyId { serial: self.next_serial, slot, cache: self.cache };
        self.next_serial = self.next_serial.saturating_add(1);
        self.bodies[slot.0 as usize] = Some(BodyRecord::reserved(id, extent));
        id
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
        match self.body(id.slot).callers.len() {
            0 => _ = self.erase(&[id], memory, &mut Vec::new()),
            // Another body still names this slot.
            _ => self.leave_to_cycles(id.slot),
        }
    }

    /// Gives the address to call.
    pub(crate) fn add_edge(&mut self, caller: BodySlot, callee: BodyId) -> Result<CodeAddr, Error> {
        self.find_callable(callee)?;
        self.link(caller, callee.slot);
        Ok(self.start(callee.slot))
    }

    fn link(&mut self, caller: BodySlot, callee: BodySlot) {
        self.body_mut(callee).callers.insert(caller);
        *self.body_mut(caller).callees.entry(callee).or_default() += 1;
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
        site_data: Option<Box<SiteData>>,
        symbol: Option<&Symbol>,
    ) {
        symbol.inspect(|symbol| entry.set_name(&symbol.name));
        let previous = entry.current();
        let body = self.body_mut(slot);
        (body.life, body.entry, body.attachments) = (Life::Current, Some(entry.clone()), data);
        body.site_data = site_data;
        self.warm(entry, slot);
        self.add_version(entry, slot);
        self.stats.installed += 1;
        previous.inspect(|&previous| self.mark_retired(previous));
        // Only here, and not on revival: code that fits must settle, however much of it is hot.
        while let Some(slot) = self.recency.next_to_cool(self.free_bytes()) {
            self.rank(slot, Some(Warmth::Cold));
            self.bypass(slot, Some(slot));
        }
    }

    /// Points the entry of a current body at its fallback. `cold` stays current all the same.
    fn bypass(&mut self, slot: BodySlot, cold: Option<BodySlot>) {
        let entry = self.entry_of(slot);
        entry.lead_to_fallback(cold);
        self.links.follow(std::ptr::from_ref(entry).addr());
    }

    /// Keeps the cell from ever holding zero, unless the embedder has asked for that.
    pub(crate) fn expect_machine_calls(&mut self, entry: &EntryState) {
        if !entry.has_fallback.load(Relaxed) {
            self.set_fallback(entry, no_body::address());
        }
    }

    pub(crate) fn set_fallback(&mut self, entry: &EntryState, fallback: CodeAddr) {
        entry.set_fallback(fallback);
        self.links.follow(std::ptr::from_ref(entry).addr());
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
        self.links.follow(std::ptr::from_ref(entry).addr());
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
        if !self.freeze_links(key, body) && users.is_empty() {
            return self.unlink(body.slot);
        }
        // It may be cold.
        self.warm(entry, body.slot);
        users.into_iter().for_each(|user| self.link(user, body.slot));
        self.mark_retired(body.slot);
    }

    fn unlink(&mut self, slot: BodySlot) {
        self.bypass(slot, None);
        self.mark_retired(slot);
    }

    fn mark_retired(&mut self, slot: BodySlot) {
        self.stats.retired += 1;
        self.leave_to_cycles(slot);
    }

    fn leave_to_cycles(&mut self, slot: BodySlot) {
        let may_be_evicted = self.evicts_parked && self.landable_sites(slot).is_some();
        self.rank(slot, may_be_evicted.then_some(Warmth::Retired));
        self.body_mut(slot).life = Life::Retired { after: self.cycle };
        self.newly_retired += self.extent(slot).size;
        self.retired_bytes += self.extent(slot).size;
        self.suspect(slot);
    }
}

/// Holders. Each makes a suspect as it lets go. One whose address a carrier may have taken meanwhile, as from
/// a pin, also marks the body used in this cycle (rule 5).
impl Ledger {
    /// Gives the body's offset, and the address of its entry.
    pub(crate) fn pin(&mut self, id: BodyId) -> Result<(usize, usize), Error> {
        let body = self.find_callable(id)?;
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

    pub(crate) fn add_summary(&mut self, uses: &[Use]) {
        for &Use { body, can_land } in uses {
            let body = self.body_mut(body);
            *if can_land { &mut body.landable_summaries } else { &mut body.summaries } += 1;
            // Such a stack has yet to be diverted, and will then be in the pads.
            if let Some(pads) = body.pads.filter(|_| can_land) {
                self.body_mut(pads).summaries += 1;
            }
        }
    }

    pub(crate) fn drop_summary(&mut self, uses: &[Use]) {
        for &Use { body: slot, can_land } in uses {
            let body = self.body_mut(slot);
            *if can_land { &mut body.landable_summaries } else { &mut body.summaries } -= 1;
            let is_forgotten = body.life == Life::Evacuated && body.landable_summaries == 0;
            if let Some(pads) = body.pads.filter(|_| can_land) {
                self.body_mut(pads).summaries -= 1;
                self.suspect(pads);
            }
            if is_forgotten { self.vacate(slot) } else { self.suspect(slot) }
        }
    }

    /// As `mark_used`, for a parked frame that could land.
    pub(crate) fn mark_parked(&mut self, slot: BodySlot) {
        self.body_mut(slot).parked_in = self.cycle;
        self.suspect(slot);
    }

    /// Keeps a body through the present cycle.
    pub(crate) fn mark_used(&mut self, slot: BodySlot) {
        self.body_mut(slot).used_in = self.cycle;
        self.suspect(slot);
    }

    /// Drops the calls that a body makes, and its references to the heap.
    fn cut_edges(&mut self, slot: BodySlot) {
        for entry in mem::take(&mut self.body_mut(slot).calls_through) {
            self.cell_users.remove(&(Arc::as_ptr(&entry).addr(), slot));
        }
        self.links.forget(slot);
        self.forget_heap_words(slot);
        for callee in mem::take(&mut self.body_mut(slot).callees).into_keys() {
            self.body_mut(callee).callers.remove(&slot);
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

    /// Leaves them to the next cycle, which they help to make due.
    pub(crate) fn put_back(&mut self, mut suspects: Vec<BodyId>) {
        for &id in &suspects {
            self.newly_retired += self.find(id).map_or(0, |body| body.extent.size);
        }
        self.suspects.append(&mut suspects);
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
            } else if body.callers.is_empty() && body.callees.is_empty() {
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
        for id in dead {
            self.rank(id.slot, None);
            let body = self.body_mut(id.slot);
            let (extent, entry, site_data) =
                (body.extent, body.entry.take(), body.site_data.take());
            let was_retired = mem::replace(&mut body.life, Life::Evacuated) != Life::Reserved;
            data.append(&mut body.attachments);
            if let Some(SiteData { attachments, diversion, .. }) = site_data.map(|it| *it) {
                data.extend(attachments.into_iter().chain(diversion.map(|it| Box::new(it) as _)));
            }
            if body.is_invalidated {
                self.invalidated.remove(id);
            }
            if let Some(entry) = entry {
                self.remove_version(&entry, id.slot);
                self.stats.freed += 1;
            }
            if self.body(id.slot).landable_summaries == 0 {
                self.vacate(id.slot);
            }
            self.pages.vacate(extent);
            if self.is_pads(extent) {
                self.pad_allocator.free(extent);
                self.stats.pad_bytes -= extent.size;
                continue;
            }
            self.allocator.free(extent);
            self.stats.used_bytes -= extent.size;
            self.retired_bytes -= if was_retired { extent.size } else { 0 };
        }
        // SAFETY: no extent touches them, and none can be reserved while the ledger is borrowed.
        if self.pages.trim(|pages| unsafe { memory.release(pages.range()) }.is_ok()) {
            memory.dump_only(self.resident());
        }
        (self.stats.freed - before) as usize
    }

    fn vacate(&mut self, slot: BodySlot) {
        self.bodies[slot.0 as usize] = None;
        self.vacant.push(slot);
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
