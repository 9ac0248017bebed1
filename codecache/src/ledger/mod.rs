//! The ledger: the life of every body, and what holds it. It knows where a body lies, but touches no code memory.
//!
//! ```text
//!   add           install            retire             condemn             erase
//! ------> Reserved -----> Current <-> Cold -----> Retired -------> Condemned ----->
//!            |                                       \-> Invalidated -/    \-> Evacuated -->
//!            \-> Abandoned, or Pads: both go as a retired body does
//! ```
//!
//! One lock guards it. That lock is never held across a system call, a handshake, an observer or an embedder's
//! destructor (rule 7), so a running carrier may wait for it. Pinning and condemning both happen under it, so one of
//! them wins outright (rule 5).

mod calls;
mod cell;
mod entries;
mod holders;
pub(crate) mod no_body;
mod record;
mod slots;
mod sweep;
mod unseen;

pub(crate) use calls::{Callee, Place};
pub(crate) use cell::EntryState;
pub(crate) use record::{Attachment, BodyRecord, CycleNumber, Life, Use, UseKind};
pub(crate) use slots::EmptyGroup;
pub(crate) use sweep::Dead;

use crate::body::{BodyId, BodySlot, CacheId};
use crate::error::Error;
use crate::space::Extent;
use crate::stats::Stats;
use record::{Extras, Link};
use stackwalk::CodeAddr;
use std::num::NonZeroU64;
use std::sync::Arc;

// How many records this thread has looked at, by which tests measure work.
#[cfg(test)]
thread_local!(pub(crate) static LOOKS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });

pub(crate) struct Ledger {
    cache: CacheId,
    /// The address that extents count from.
    base: CodeAddr,
    bodies: slots::Slots,
    next_serial: NonZeroU64,
    calls: calls::Calls,
    sweep: sweep::Sweep,
    unseen: unseen::Unseen,
    /// The last cycle to have begun.
    cycle: CycleNumber,
    /// The last to have marked all that it found in use.
    marked: CycleNumber,
    /// The bodies whose life or entry has changed since the features were last told.
    changed: Vec<BodySlot>,
    pub(crate) counts: Counts,
}

/// The ledger's part of the statistics.
#[derive(Default)]
pub(crate) struct Counts {
    pub(crate) installed: u64,
    retired: u64,
    invalidated: u64,
    pub(crate) freed: u64,
    /// Bytes of the bodies that wait to be freed, without pads.
    pub(crate) retired_bytes: usize,
    /// What the foreign bodies that wait to be freed count as, towards a cycle.
    pub(crate) retired_outside_bytes: usize,
    pub(crate) since_last_cycle: SinceLastCycle,
    /// Whether any body has been published to an entry.
    pub(crate) has_had_entry: bool,
    /// How many bodies have extras, and how many entries have a body.
    extras: usize,
    entries: usize,
}

/// What has happened since the last cycle began.
#[derive(Default)]
pub(crate) struct SinceLastCycle {
    pub(crate) retired_bytes: usize,
    pub(crate) reserved_bytes: usize,
    /// Whether something other than room for code has run short.
    pub(crate) is_cycle_wanted: bool,
}

/// Questions.
impl Ledger {
    pub(crate) fn new(cache: CacheId, base: CodeAddr) -> Self {
        let (bodies, calls, sweep, cycle, changed, counts) = Default::default();
        let next_serial = NonZeroU64::MIN;
        Self {
            cache,
            base,
            bodies,
            next_serial,
            calls,
            sweep,
            unseen: Default::default(),
            cycle,
            marked: CycleNumber(1),
            changed,
            counts,
        }
    }

    pub(crate) fn cycle(&self) -> CycleNumber {
        self.cycle
    }

    pub(crate) fn bodies(&self) -> impl Iterator<Item = &BodyRecord> {
        self.bodies.iter()
    }

    pub(crate) fn body(&self, slot: BodySlot) -> &BodyRecord {
        #[cfg(test)]
        LOOKS.set(LOOKS.get() + 1);
        self.bodies.get(slot).expect("a held body has not been freed")
    }

    fn body_mut(&mut self, slot: BodySlot) -> &mut BodyRecord {
        self.bodies.get_mut(slot).expect("a held body has not been freed")
    }

    /// From now on the body has some.
    fn extras_mut(&mut self, slot: BodySlot) -> &mut Extras {
        let body = self.bodies.get_mut(slot).expect("a held body has not been freed");
        body.extras.get_or_insert_with(|| {
            self.counts.extras += 1;
            Box::new(Extras::NONE)
        })
    }

    /// Gives how many slots take memory.
    pub(crate) fn fill_in(&self, stats: &mut Stats) -> usize {
        /// With the counts of its `Arc`.
        const ENTRY: usize = size_of::<(EntryState, [usize; 2])>();
        let (counts, slots) = (&self.counts, self.bodies.resident());
        (stats.installed, stats.retired) = (counts.installed, counts.retired);
        (stats.invalidated, stats.freed) = (counts.invalidated, counts.freed);
        stats.metadata_bytes = slots * size_of::<BodyRecord>()
            + counts.extras * size_of::<Extras>()
            + counts.entries * ENTRY;
        slots
    }

    /// The record of `id`, unless that body is freed or condemned.
    pub(crate) fn find(&self, id: BodyId) -> Option<&BodyRecord> {
        let body = self.bodies.get(id.slot)?;
        (body.id == id && !matches!(body.life, Life::Condemned | Life::Evacuated)).then_some(body)
    }

    /// The body in `slot`, if there is one and it begins at `address`.
    pub(crate) fn starting_at(&self, address: CodeAddr, slot: BodySlot) -> Option<&BodyRecord> {
        self.bodies.get(slot).filter(|_| self.start(slot) == address)
    }

    /// As `find`, for a new way into the body. Neither an invalidated one nor its pads can have any.
    pub(crate) fn find_callable(&self, id: BodyId) -> Result<&BodyRecord, Error> {
        let is_callable = |body: &&BodyRecord| !matches!(body.life, Life::Invalidated | Life::Pads);
        self.find(id).filter(is_callable).ok_or(Error::Freed(id))
    }

    /// The same, for a way in that can be taken at once.
    pub(crate) fn find_runnable(&self, id: BodyId) -> Result<&BodyRecord, Error> {
        let body = self.find_callable(id)?;
        body.life.is_published().then_some(body).ok_or(Error::Unpublished(id))
    }

    pub(crate) fn start(&self, slot: BodySlot) -> CodeAddr {
        CodeAddr(self.base.0.wrapping_add(self.body(slot).extent().offset))
    }

    /// Each of these is still in the ledger, and may be listed more than once.
    pub(crate) fn changed(&self) -> &[BodySlot] {
        &self.changed
    }

    pub(crate) fn forget_changes(&mut self) {
        self.changed.clear();
        self.changed.shrink_to(1024);
    }
}

/// The steps of a life, up to the cycle that ends it.
impl Ledger {
    /// A new body, which is reserved.
    pub(crate) fn add(&mut self, extent: Extent) -> BodyId {
        let (serial, cache) = (self.next_serial, self.cache);
        self.next_serial = serial.saturating_add(1);
        self.counts.since_last_cycle.reserved_bytes += extent.size;
        self.bodies.insert(|slot| BodyRecord::reserved(BodyId { serial, slot, cache }, extent)).id
    }

    /// The caller gives back their memory, holding no lock, and then [restores](Self::restore_slots) them.
    pub(crate) fn withdraw_empty_slots(&mut self) -> Vec<EmptyGroup> {
        self.bodies.withdraw_empty()
    }

    pub(crate) fn restore_slots(&mut self, groups: Vec<EmptyGroup>) {
        self.bodies.restore(groups);
    }

    pub(crate) fn resize(&mut self, reserved: BodySlot, extent: Extent) {
        self.body_mut(reserved).set_extent(extent);
    }

    /// Gives up a reserved body. The caller frees it now, unless another body still names it.
    pub(crate) fn cancel(&mut self, slot: BodySlot) -> Option<Dead> {
        self.cut_calls(slot, Self::suspect);
        if self.body(slot).extras().calls == 0 {
            return Some(self.condemn(slot));
        }
        self.leave_to_cycles(slot, Life::Abandoned);
        None
    }

    /// Makes a reserved body current. With an entry, that leads to it from now on, and the one before is retired.
    pub(crate) fn install(
        &mut self,
        slot: BodySlot,
        entry: Option<&Arc<EntryState>>,
        attachments: Vec<Attachment>,
    ) {
        let body = self.body_mut(slot);
        (body.life, body.entry) = (Life::Current, entry.cloned());
        if !attachments.is_empty() {
            self.extras_mut(slot).attachments = attachments;
        }
        self.counts.installed += 1;
        if let Some(entry) = entry {
            self.counts.has_had_entry = true;
            let previous = entry.current();
            self.add_version(entry, slot);
            self.lead_to(entry, slot);
            previous.inspect(|&previous| self.mark_retired(previous));
        }
    }

    /// Says whether the body was current, and is not that of a permanent entry.
    pub(crate) fn retire(&mut self, id: BodyId) -> bool {
        let may_go =
            self.find(id).is_some_and(|body| body.life.is_current() && !body.is_permanent());
        may_go.then(|| self.unlink(id.slot)).is_some()
    }

    fn unlink(&mut self, slot: BodySlot) {
        self.lead_to_fallback(slot, None);
        self.mark_retired(slot);
    }

    fn mark_retired(&mut self, slot: BodySlot) {
        self.counts.retired += 1;
        self.leave_to_cycles(slot, Life::Retired);
    }

    fn leave_to_cycles(&mut self, slot: BodySlot, life: Life) {
        let size = self.body(slot).extent().size;
        self.counts.since_last_cycle.retired_bytes += size;
        self.counts.retired_bytes += size;
        self.make_candidate(slot, life);
    }

    /// For every cycle that begins later.
    fn make_candidate(&mut self, slot: BodySlot, life: Life) {
        self.body_mut(slot).retired_in = self.cycle;
        self.sweep.save(slot);
        self.set_life(slot, life);
        self.suspect(slot);
    }

    fn set_life(&mut self, slot: BodySlot, life: Life) {
        self.body_mut(slot).life = life;
        self.changed.push(slot);
    }

    /// Lets a retired body go without its landable frames, which are being diverted to `pads`, a reserved body
    /// with what it keeps (rule 20). It counts as calling those, and each summary that names it in their place counts for them too.
    pub(crate) fn invalidate(&mut self, slot: BodySlot, pads: Option<(BodySlot, Attachment)>) {
        self.counts.invalidated += 1;
        self.unlist_version(slot);
        if let Some((pads, kept)) = pads {
            self.extras_mut(pads).attachments.push(kept);
            self.extras_mut(slot).pads = Link::to(Some(pads));
            self.extras_mut(pads).holders.summaries =
                self.body(slot).extras().holders.landable_summaries;
            self.make_candidate(pads, Life::Pads);
            self.add_call(slot, None, &Callee::Body(pads));
        }
        stackwalk::plant!(EvacuateAtOnce => { self.set_life(slot, Life::Invalidated); return self.suspect(slot) });
        // A cycle that is under way may have passed some stacks by before there was a diversion.
        self.make_candidate(slot, Life::Invalidated);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn metadata_is_the_records_their_extras_and_the_entries() {
        let mut ledger = Ledger::new(CacheId::fresh(), CodeAddr(0));
        let bodies = [0; 7].map(|place| ledger.add(Extent::outside(place)).slot);
        bodies[..3].iter().for_each(|&slot| ledger.mark_used(slot));
        ledger.counts.entries = 5;
        let mut stats = Stats::default();
        assert_eq!(ledger.fill_in(&mut stats), 7);
        let entry = size_of::<EntryState>() + 2 * size_of::<usize>();
        assert_eq!(
            stats.metadata_bytes,
            7 * size_of::<BodyRecord>() + 3 * size_of::<Extras>() + 5 * entry
        );
    }

    #[test]
    fn only_a_body_that_was_published_may_have_run() {
        let mut ledger = Ledger::new(CacheId::fresh(), CodeAddr(0));
        let [cancelled, retired] = [0, 1].map(|place| ledger.add(Extent::outside(place)));
        ledger.install(retired.slot, None, Vec::new());
        ledger.retire(retired);
        let dead = [ledger.cancel(cancelled.slot).unwrap(), ledger.condemn(retired.slot)];
        assert_eq!(dead.map(|it| it.may_have_run()), [false, true]);
    }

    #[test]
    fn body_that_is_held_is_no_suspect_until_it_is_let_go() {
        let mut ledger = Ledger::new(CacheId::fresh(), CodeAddr(0));
        let body = ledger.add(Extent::outside(0));
        ledger.install(body.slot, None, Vec::new());
        ledger.pin(body).unwrap();
        ledger.retire(body);
        assert_eq!((ledger.suspects().count(), ledger.has_stale_sites()), (0, false));
        ledger.unpin(body.slot);
        assert_eq!(Vec::from_iter(ledger.suspects()), [body]);
    }
}
