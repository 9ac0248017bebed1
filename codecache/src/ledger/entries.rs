//! The bodies of each entry that have not been freed, linked through their records: a set would cost every install
//! two searches.

use super::Ledger;
use crate::body::{BodyId, BodySlot};
use crate::table::EntryState;

impl Ledger {
    /// Newest first.
    pub(crate) fn versions_of(&self, entry: &EntryState) -> Vec<BodyId> {
        let slots = std::iter::successors(entry.newest(), |&slot| self.body(slot).older);
        slots.map(|slot| self.body(slot).id).collect()
    }

    pub(super) fn add_version(&mut self, entry: &EntryState, slot: BodySlot) {
        self.body_mut(slot).older = entry.newest();
        entry.newest().inspect(|&older| self.body_mut(older).newer = Some(slot));
        entry.set_newest(Some(slot));
        entry.count_version(1);
    }

    pub(super) fn remove_version(&mut self, entry: &EntryState, slot: BodySlot) {
        let (older, newer) = (self.body(slot).older, self.body(slot).newer);
        older.inspect(|&older| self.body_mut(older).newer = newer);
        match newer {
            Some(newer) => self.body_mut(newer).older = older,
            None => entry.set_newest(older),
        }
        entry.count_version(-1);
    }
}
