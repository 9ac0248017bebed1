//! Where each entry leads, and its versions. Those are linked through their records: a set would cost every install two
//! searches.

use super::{Callee, EntryState, Ledger, Life, Link, no_body};
use crate::body::{BodyId, BodySlot};
use stackwalk::CodeAddr;
use std::sync::atomic::Ordering::Relaxed;

impl Ledger {
    pub(crate) fn current(&self, entry: &EntryState) -> Option<BodyId> {
        entry.current().map(|slot| self.body(slot).id)
    }

    pub(super) fn lead_to(&mut self, entry: &EntryState, slot: BodySlot) {
        self.set_life(slot, Life::Current);
        entry.lead_to(slot, self.start(slot));
        self.calls.follow(entry);
    }

    /// For the entry of a current body, if it has one. `cold` stays current all the same.
    pub(super) fn lead_to_fallback(&mut self, slot: BodySlot, cold: Option<BodySlot>) {
        if let Some(entry) = self.bodies.get(slot).and_then(|it| it.entry.as_ref()) {
            entry.lead_to_fallback(cold);
            self.calls.follow(entry);
        }
    }

    /// Points the entry of a current body at its fallback, until it is [revived](Self::revive).
    pub(crate) fn cool(&mut self, slot: BodySlot) {
        self.set_life(slot, Life::Cold);
        self.lead_to_fallback(slot, Some(slot));
    }

    /// Points the cell at the current body again, if there is one.
    pub(crate) fn revive(&mut self, entry: &EntryState) -> Option<CodeAddr> {
        self.lead_to(entry, entry.current()?);
        // Loaded, or the compiler could keep only an offset past the lock, which no interrupt finds.
        Some(entry.word())
    }

    pub(crate) fn set_evictable(&mut self, entry: &EntryState, evictable: bool) {
        entry.evictable.store(evictable, Relaxed);
        self.revive(entry);
    }

    pub(crate) fn set_fallback(&mut self, entry: &EntryState, fallback: CodeAddr) {
        entry.set_fallback(fallback);
        match entry.current() {
            Some(slot) if self.body(slot).life != Life::Cold || !entry.is_evictable() => {
                self.lead_to(entry, slot);
            }
            cold => {
                entry.lead_to_fallback(cold);
                self.calls.follow(entry);
            }
        }
    }

    /// Keeps the cell from ever holding zero, unless the embedder has asked for that.
    pub(crate) fn expect_machine_calls(&mut self, entry: &EntryState) {
        if !entry.has_fallback.load(Relaxed) {
            self.set_fallback(entry, no_body::address());
        }
    }

    /// Retires the body of an entry whose last handle has gone. Nothing can change the cell again, so
    /// it is left leading there, and each call through it becomes a direct call.
    pub(crate) fn close_entry(&mut self, entry: &EntryState) {
        let Some(last) = entry.current() else { return };
        let calls = Vec::from_iter(self.calls.through(entry));
        if calls.is_empty() {
            return self.unlink(last);
        }
        // It may be cold.
        self.revive(entry);
        calls
            .into_iter()
            .for_each(|(caller, site)| self.add_call(caller, site, &Callee::Body(last)));
        self.mark_retired(last);
    }

    /// Those that have been neither invalidated nor freed, newest first.
    pub(crate) fn versions_of(&self, entry: &EntryState) -> Vec<BodyId> {
        let slots = std::iter::successors(entry.newest(), |&slot| self.body(slot).older.get());
        slots.map(|slot| self.body(slot).id).collect()
    }

    pub(super) fn add_version(&mut self, entry: &EntryState, slot: BodySlot) {
        self.body_mut(slot).older = Link::to(entry.newest());
        entry.newest().inspect(|&older| self.body_mut(older).newer = Link::to(Some(slot)));
        entry.set_newest(Some(slot));
        self.counts.entries += usize::from(entry.count_version(1) == 1);
    }

    /// It counts as a version until it is erased.
    pub(super) fn unlist_version(&mut self, slot: BodySlot) {
        let (older, newer) = (self.body(slot).older, self.body(slot).newer);
        older.get().inspect(|&older| self.body_mut(older).newer = newer);
        match (newer.get(), &self.body(slot).entry) {
            (Some(newer), _) => self.body_mut(newer).older = older,
            (None, Some(entry)) => entry.set_newest(older.get()),
            (None, None) => {}
        }
    }
}
