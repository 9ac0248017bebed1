//! The call sites that can be patched, and where each leads (rule 21).
//!
//! Each is one of the ledger's calls. A site keeps both its old target and its new one until it has changed on every
//! core. One that leads to an entry copies the entry's cell, and keeps no body: it has been relinked, on every core,
//! before a cycle that could free that body walks.

use crate::arch::{self, Branch, VENEER_LEN};
use crate::body::{BodyId, BodySlot};
use crate::error::Error;
use crate::ledger::{Callee, Dead, Ledger, Life, Place, no_body};
use crate::store::{Feature, Locks, Store, Written};
use crate::sys::{CodeMemory, Fetched};
use stackwalk::CodeAddr;
use stackwalk::sync::Mutex;
use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

/// Its lock comes before the ledger's. It is held while code is changed, and so keeps that code from being freed.
#[derive(Default)]
pub(crate) struct Patching(pub(super) Mutex<Table>);

#[derive(Default)]
pub(super) struct Table {
    pub(super) sites: BTreeMap<Place, Site>,
    /// Those whose code may lead elsewhere than they should, in the order in which they changed.
    pub(super) stale: Vec<Place>,
    /// What has been replaced, but may not have reached every core.
    pub(super) unsynchronised: Vec<Range<usize>>,
}

pub(super) struct Site {
    pub(super) branch: Branch,
    pub(super) veneer: CodeAddr,
    pub(super) destination: Destination,
    pub(super) state: State,
}

/// A [`Target`](crate::Target) that keeps no entry open.
pub(super) struct Destination {
    /// `None` is outside the cache.
    pub(super) callee: Option<Callee>,
    /// Unless that is an entry.
    pub(super) address: CodeAddr,
}

#[derive(Clone, Copy)]
pub(super) enum State {
    /// Its region is still being written.
    Declared,
    /// With the body that its entry gets in the site's own batch. The site leads there while that is still reserved.
    Written(Option<BodyId>),
}

impl Site {
    fn target(&self, ledger: &Ledger) -> Option<CodeAddr> {
        let State::Written(next) = self.state else { return None };
        let next = next.filter(|&it| ledger.find(it).is_some_and(|it| it.life == Life::Reserved));
        Some(match (&self.destination.callee, next) {
            (Some(Callee::Entry(_)), Some(next)) => ledger.start(next.slot),
            (Some(Callee::Entry(entry)), None) => {
                Some(entry.word()).filter(|it| it.0 != 0).unwrap_or_else(no_body::address)
            }
            _ => self.destination.address,
        })
    }

    /// Gives the bytes that it has changed.
    ///
    /// # Safety
    /// The caller has the table's lock, and the site is in it.
    unsafe fn write(
        &self,
        target: CodeAddr,
        memory: &CodeMemory,
    ) -> Result<Option<[Range<usize>; 2]>, Error> {
        let (Self { branch, veneer, .. }, base) = (self, memory.address(0).0);
        let near =
            branch.to(target.0).or_else(|| branch.to(veneer.0)).expect("the veneer is in reach");
        let (word, field) = (veneer.0 + VENEER_LEN / 2 - base, branch.field - base);
        // SAFETY: the region declared both, and the lock keeps other stores and the free away.
        let changed = unsafe {
            // Even for a near target. A core may see these two stores in either order, and so must find no
            // target in the veneer that is older than the last.
            memory.replace(word, &target.0.to_ne_bytes())? | memory.replace(field, &near)?
        };
        Ok(changed.then(|| [word..word + VENEER_LEN / 2, field..field + near.len()]))
    }
}

fn places_in(slot: BodySlot) -> RangeInclusive<Place> {
    (slot, 0)..=(slot, u32::MAX)
}

impl Table {
    /// Makes the code agree with the table, on every core. What fails is tried again by the next call.
    pub(super) fn relink(&mut self, Store { ledger, memory, .. }: &Store) -> Result<(), Error> {
        let mut locked = ledger.lock();
        self.stale.extend(locked.take_stale_sites());
        // A body that is being freed no longer keeps what it calls.
        let live = self.stale.iter().filter_map(|&place| Some((place, self.sites.get(&place)?)));
        let live = live.filter(|((slot, _), _)| locked.body(*slot).life != Life::Condemned);
        let targets = Vec::from_iter(
            live.filter_map(|(place, site)| Some((place, site, site.target(&locked)?))),
        );
        drop(locked);

        for &(_, site, target) in &targets {
            // SAFETY: we have the lock.
            self.unsynchronised
                .extend(unsafe { site.write(target, memory) }?.into_iter().flatten());
        }
        if !self.unsynchronised.is_empty() {
            memory.make_visible(self.unsynchronised.iter().cloned(), Fetched::OldBytes)?;
        }
        if !targets.is_empty() {
            let mut ledger = ledger.lock();
            targets.iter().for_each(|(place, site, _)| {
                ledger.settle_site(*place, site.destination.callee.as_ref())
            });
        }
        self.unsynchronised.clear();
        self.stale.clear();
        Ok(())
    }
}

impl Feature for Patching {
    fn publishing(&self, store: &Store, bodies: &[Written<'_>]) -> Result<(), Error> {
        if !bodies.iter().any(|body| body.is_patchable) {
            return Ok(());
        }
        let batch = BTreeMap::from_iter(
            bodies.iter().filter_map(|it| Some((it.entry?.key(), it.location.body))),
        );
        let mut table = self.0.lock();
        for body in bodies {
            for (_, site) in table.sites.range_mut(places_in(body.location.body.slot)) {
                site.state = State::Written(match &site.destination.callee {
                    Some(Callee::Entry(entry)) => batch.get(&entry.key()).copied(),
                    _ => None,
                });
                let target = site.target(&store.ledger.lock()).expect("it is being written");
                // SAFETY: we have the lock, and the veneer lies in an extent to which nothing leads yet.
                unsafe {
                    store
                        .memory
                        .write(site.veneer.0 - store.memory.address(0).0, &arch::veneer(0))?;
                    site.write(target, &store.memory)?;
                }
            }
        }
        Ok(())
    }

    fn relink(&self, store: &Store) -> Result<(), Error> {
        self.0.lock().relink(store)
    }

    fn freeing(&self, _: &Store, dead: &[Dead]) {
        let sites = &mut self.0.lock().sites;
        dead.iter()
            .for_each(|it| sites.extract_if(places_in(it.id.slot), |_, _| true).for_each(drop));
    }

    fn freeze(&self) -> Box<dyn Locks + '_> {
        Box::new(self.0.lock())
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::{CodeCache, Config, Target};
    use testkit::host::code;

    /// Those bytes are what the cores are then told of.
    #[test]
    fn site_says_which_bytes_it_has_changed_even_if_only_its_veneer_has() {
        let cache = CodeCache::new(Config::default()).unwrap();
        let (store, mut region) = (&cache.core.store, cache.reserve(24 + VENEER_LEN, 16).unwrap());
        region.write(0, code::UP_TO_A_DIRECT_CALL).unwrap();
        let far = region.address().0 ^ 1 << 40;
        region.call_site(code::DIRECT_CALL, 24, Target::Host(CodeAddr(far))).unwrap();
        let start = region.address().0 - store.memory.address(0).0;
        let table = store.features.get::<Patching>().0.lock();
        let site = table.sites.values().next().unwrap();
        // SAFETY: we have the lock, and the code never runs.
        let write = |target| unsafe { site.write(CodeAddr(target), &store.memory) }.unwrap();
        let (word, end) = (start + 24 + VENEER_LEN, start + code::UP_TO_A_DIRECT_CALL.len());
        let changed = Some([word - 8..word, end - 4..end]);
        assert_eq!([far, far, far + 64].map(write), [changed.clone(), None, changed]);
    }
}
