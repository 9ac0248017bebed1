//! The bodies that have a landing, from publishing until their pads are freed.

use super::pads;
use crate::body::BodyId;
use crate::error::Error;
use crate::ledger::Dead;
use crate::sites::Sites;
use crate::space::{Allocator, Extent};
use crate::store::{Feature, Locks, Store, Written, code_at};
use crate::unwinder::has_unwind_info;
use stackwalk::internal::{Diversion, expect_unwinders, note_code};
use stackwalk::sync::Mutex;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// Its lock comes before the ledger's.
#[derive(Default)]
pub(crate) struct Invalidation(pub(super) Mutex<Table>);

#[derive(Default)]
pub(super) struct Table {
    /// Of the layout's `pads`.
    allocator: Option<Allocator>,
    bodies: BTreeMap<BodyId, (Landable, Stage)>,
    /// By the body that the pads are.
    pads: BTreeMap<BodyId, (Extent, Diversion)>,
    /// The invalidated bodies that have not been freed, nor been found unable to run.
    pub(super) may_run: BTreeSet<BodyId>,
    /// Whether any body ever has.
    has_landings: bool,
    has_unwind_info: bool,
}

#[derive(Clone)]
pub(super) struct Landable {
    pub(super) sites: Arc<Sites>,
    /// Where its pads will lie. Until then those addresses take no memory.
    pub(super) room: Extent,
}

#[derive(Clone, Copy)]
enum Stage {
    Valid,
    MakingPads,
    DivertedTo(BodyId),
}

pub(super) struct AlreadyBegun;

impl Table {
    /// An unwinder that has read the address of a freed body may find the rules of any other there.
    fn note(&mut self, store: &Store, fact: impl FnOnce(&mut Self)) {
        fact(self);
        if self.has_landings && self.has_unwind_info {
            expect_unwinders(&store.registry);
        }
    }

    /// Gives what the pads are made from, if the body needs any.
    pub(super) fn begin(&mut self, body: BodyId) -> Result<Option<Landable>, AlreadyBegun> {
        let Some((landable, stage)) = self.bodies.get_mut(&body) else { return Ok(None) };
        let Stage::Valid = stage else { return Err(AlreadyBegun) };
        *stage = Stage::MakingPads;
        Ok(Some(landable.clone()))
    }

    pub(super) fn give_up(&mut self, body: BodyId) {
        self.bodies.entry(body).and_modify(|(_, stage)| *stage = Stage::Valid);
    }

    pub(super) fn finish(&mut self, body: BodyId, pads: Option<(BodyId, Diversion)>) {
        self.may_run.insert(body);
        if let Some(((landable, stage), (pads, diversion))) = self.bodies.get_mut(&body).zip(pads) {
            *stage = Stage::DivertedTo(pads);
            self.pads.insert(pads, (landable.room, diversion));
        }
    }
}

impl Feature for Invalidation {
    fn publishing(&self, store: &Store, bodies: &[Written<'_>]) -> Result<(), Error> {
        for written in bodies {
            // SAFETY: it has been written, and nothing leads to it yet.
            note_code(&store.registry, unsafe { code_at(written.location) });
            if store.config.unwindable && written.symbol.is_some_and(|it| has_unwind_info(it)) {
                self.0.lock().note(store, |table| table.has_unwind_info = true);
            }
            // Pads have the sites of another body.
            let body = written.location.body;
            let Some(sites) = written.sites.filter(|it| it.body == body && !it.landable.is_empty())
            else {
                continue;
            };
            let mut table = self.0.lock();
            table.note(store, |table| table.has_landings = true);
            let allocator =
                table.allocator.get_or_insert_with(|| Allocator::new(store.space.layout.pads));
            let room = allocator.allocate(pads::size_for(sites, written.symbol), 1);
            if room.is_none() || allocator.largest_hole() < store.space.layout.pads.size / 8 {
                store.ledger.lock().counts.since_last_cycle.is_cycle_wanted = true;
            }
            let room = room.ok_or(Error::NoRoomForPads(body))?;
            table.bodies.insert(body, (Landable { sites: sites.clone(), room }, Stage::Valid));
            // Under this lock none of its pages is going back to the system.
            let _space = store.space.lock();
            store.memory.commit(room.range())?;
        }
        Ok(())
    }

    fn freeing(&self, store: &Store, dead: &[Dead]) {
        let Table { allocator, bodies, pads, may_run, .. } = &mut *self.0.lock();
        for Dead { id, .. } in dead {
            may_run.remove(id);
            let room = match bodies.remove(id) {
                Some((_, Stage::DivertedTo(its_pads))) => {
                    // SAFETY: the cycle began after the invalidation, and no stack or holder has kept the body.
                    pads.entry(its_pads).and_modify(|(_, diversion)| unsafe { diversion.seal() });
                    None
                }
                Some((landable, _)) => Some(landable.room),
                None => pads.remove(id).map(|(room, _)| {
                    store.counters.lock().pad_bytes -= room.size;
                    room
                }),
            };
            allocator.iter_mut().zip(room).for_each(|(allocator, room)| allocator.free(room));
        }
    }

    fn freeze(&self) -> Box<dyn Locks + '_> {
        Box::new(self.0.lock())
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::body::CacheId;
    use crate::ledger::Ledger;

    #[test]
    fn invalidation_that_was_given_up_can_begin_again() {
        let (mut table, room) = (Table::default(), Extent::outside(0));
        let body = Ledger::new(CacheId::fresh(), stackwalk::CodeAddr(0)).add(room);
        table
            .bodies
            .insert(body, (Landable { sites: Arc::new(Sites::none(body)), room }, Stage::Valid));
        assert!(table.begin(body).is_ok() && table.begin(body).is_err());
        table.give_up(body);
        assert!(table.begin(body).is_ok());
    }

    #[test]
    fn symbol_with_no_unwind_information_brings_no_unwinder() {
        let config = crate::Config { unwindable: true, ..Default::default() };
        let cache = crate::CodeCache::new(config).unwrap();
        let table = &cache.core.store.features.get::<Invalidation>().0;
        let (entry, mut region) =
            (cache.entry::<extern "C" fn()>(), cache.reserve(16, 16).unwrap());
        region.describe(crate::Symbol::new("f"));
        // SAFETY: it is never called.
        unsafe { cache.publish(&entry, region) }.unwrap();
        assert!(!table.lock().has_unwind_info);
    }
}
