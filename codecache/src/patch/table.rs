//! The call sites that can be patched, and where each leads (rule 21).
//!
//! A site that leads to a body is an edge like any direct call. One that leads to an entry copies the entry's
//! cell, and needs no edge: it has been patched, on every core, before a cycle can begin.

use super::Ledger;
use crate::arch::{self, Branch, VENEER_LEN};
use crate::body::{BodyId, BodySlot};
use crate::error::Error;
use crate::sys::CodeMemory;
use crate::table::cell::EntryState;
use crate::table::no_body;
use stackwalk::{CodeAddr, plant};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

/// A body, and the offset of one of its sites.
type Place = (BodySlot, u32);

/// Where a site leads.
#[derive(Clone)]
pub(crate) enum Lead {
    Body(BodyId),
    Entry(Arc<EntryState>),
    Host(CodeAddr),
}

struct Link {
    branch: Branch,
    veneer: CodeAddr,
    lead: Lead,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    /// Its region is still being written.
    Declared,
    /// It leads to a body of its own batch, which its entry does not lead to yet.
    Ahead(CodeAddr),
    Live,
}

#[derive(Default)]
pub(super) struct Links {
    sites: BTreeMap<Place, Link>,
    /// Those that lead to each entry, its address standing for it.
    followers: BTreeSet<(usize, Place)>,
    /// Those whose code may lead elsewhere than they should, in the order in which they changed.
    stale: Vec<Place>,
    /// What has been replaced, but may not have reached every core.
    unsynchronised: Vec<Range<usize>>,
}

fn places_in(slot: BodySlot) -> std::ops::RangeInclusive<Place> {
    (slot, 0)..=(slot, u32::MAX)
}

impl Links {
    fn followers_of(
        followers: &BTreeSet<(usize, Place)>,
        entry: usize,
    ) -> impl Iterator<Item = Place> {
        let all = (entry, (BodySlot(0), 0))..=(entry, (BodySlot(u32::MAX), u32::MAX));
        followers.range(all).map(|&(_, place)| place)
    }

    /// The cell of the entry at this address may have changed.
    #[inline]
    pub(super) fn follow(&mut self, entry: usize) {
        plant!(SkipRelinking => return);
        if !self.followers.is_empty() {
            self.stale.extend(Self::followers_of(&self.followers, entry));
        }
    }

    /// Drops the sites of a body that nothing will run.
    #[inline]
    pub(super) fn forget(&mut self, slot: BodySlot) {
        if self.sites.is_empty() {
            return;
        }
        for (place, link) in self.sites.extract_if(places_in(slot), |_, _| true) {
            if let Lead::Entry(entry) = link.lead {
                self.followers.remove(&(Arc::as_ptr(&entry).addr(), place));
            }
        }
    }
}

impl Ledger {
    pub(crate) fn has_sites(&self, slot: BodySlot) -> bool {
        self.links.sites.range(places_in(slot)).next().is_some()
    }

    /// Adds a site to a reserved body.
    pub(crate) fn declare_site(
        &mut self,
        place: Place,
        branch: Branch,
        veneer: CodeAddr,
        lead: Lead,
    ) -> Result<(), Error> {
        if let Lead::Body(body) = lead {
            self.find_callable(body)?;
        }
        self.take_lead(place, &lead);
        self.links.sites.insert(place, Link { branch, veneer, lead, state: State::Declared });
        Ok(())
    }

    /// Writes the sites of a body that is being published, with `batch`. The caller makes them runnable.
    pub(crate) fn write_sites(
        &mut self,
        slot: BodySlot,
        batch: &BTreeMap<usize, CodeAddr>,
        memory: &CodeMemory,
    ) -> Result<(), Error> {
        for place in
            Vec::from_iter(self.links.sites.range(places_in(slot)).map(|(&place, _)| place))
        {
            let link = self.links.sites.get_mut(&place).expect("it was just listed");
            link.state = match &link.lead {
                Lead::Entry(entry) => batch.get(&Arc::as_ptr(entry).addr()).copied(),
                _ => None,
            }
            .map_or(State::Live, State::Ahead);
            // SAFETY: the veneer lies in the body's extent, to which nothing leads yet.
            unsafe { memory.write(link.veneer.0 - self.base.0, &arch::veneer(0)) }?;
            self.write_site(place, memory)?;
        }
        Ok(())
    }

    /// The whole batch of this body has been installed.
    pub(crate) fn catch_up_sites(&mut self, slot: BodySlot) {
        for (&place, link) in self.links.sites.range_mut(places_in(slot)) {
            link.state = State::Live;
            self.links.stale.push(place);
        }
    }

    /// Whether `body` is there to be patched. One that has been freed is not.
    pub(crate) fn is_patchable(&mut self, body: BodyId) -> Result<bool, Error> {
        match self.find(body) {
            Ok(record) if record.entry.is_none() => Err(Error::Unpublished(body)),
            found => Ok(found.is_ok()),
        }
    }

    /// Whether a published site may be pointed there.
    pub(crate) fn check_lead(&mut self, lead: &Lead) -> Result<(), Error> {
        match *lead {
            Lead::Body(body) if self.find_callable(body)?.entry.is_none() => {
                Err(Error::Unpublished(body))
            }
            _ => Ok(()),
        }
    }

    /// Points a site elsewhere. Its code follows at the next [`patch_code`](Self::patch_code).
    pub(crate) fn point_site(&mut self, place @ (caller, _): Place, lead: Lead) {
        let link = self.links.sites.get_mut(&place).expect("a handle names a declared site");
        match std::mem::replace(&mut link.lead, lead.clone()) {
            Lead::Body(BodyId { slot: old, .. }) => {
                let callees = &mut self.body_mut(caller).callees;
                match callees.remove(&old) {
                    Some(calls @ 2..) => _ = callees.insert(old, calls - 1),
                    _ => _ = self.body_mut(old).callers.remove(&caller),
                }
                self.leave_behind(old);
            }
            Lead::Entry(old) => _ = self.links.followers.remove(&(Arc::as_ptr(&old).addr(), place)),
            Lead::Host(_) => {}
        }
        self.take_lead(place, &lead);
        self.links.stale.push(place);
    }

    /// A carrier that this cycle has walked already may be on its way through the old call (rule 5).
    fn leave_behind(&mut self, old: BodySlot) {
        plant!(ForgetOldTarget => return self.suspect(old));
        self.mark_used(old);
    }

    fn take_lead(&mut self, place: Place, lead: &Lead) {
        match lead {
            Lead::Body(body) => self.link(place.0, body.slot),
            Lead::Entry(entry) => {
                self.links.followers.insert((Arc::as_ptr(entry).addr(), place));
                self.expect_machine_calls(entry);
            }
            Lead::Host(_) => {}
        }
    }

    /// Points the sites that follow an entry at its last body for good. Says whether there were any.
    pub(super) fn freeze_links(&mut self, entry: usize, last: BodyId) -> bool {
        let followers = Vec::from_iter(Links::followers_of(&self.links.followers, entry));
        followers.iter().for_each(|&place| self.point_site(place, Lead::Body(last)));
        !followers.is_empty()
    }

    /// Changes an aligned word of a body that [is patchable](Self::is_patchable).
    pub(crate) fn set_word(
        &mut self,
        (slot, offset): Place,
        value: u64,
        memory: &CodeMemory,
    ) -> Result<(), Error> {
        let offset = self.extent(slot).offset + offset as usize;
        // SAFETY: the region declared that word, and the ledger's lock keeps other stores and the free away.
        let changed = unsafe { memory.replace(offset, &value.to_ne_bytes()) }?;
        self.links.unsynchronised.extend(changed.then_some(offset..offset + size_of::<u64>()));
        Ok(())
    }

    /// Makes the code agree with the links, on every core. What fails is tried again by the next call.
    #[inline]
    pub(crate) fn patch_code(&mut self, memory: &CodeMemory) -> Result<(), Error> {
        let is_done = self.links.stale.is_empty() && self.links.unsynchronised.is_empty();
        if is_done { Ok(()) } else { self.patch_stale_code(memory) }
    }

    #[cold]
    fn patch_stale_code(&mut self, memory: &CodeMemory) -> Result<(), Error> {
        for index in 0..self.links.stale.len() {
            let changed = self.write_site(self.links.stale[index], memory)?;
            self.links.unsynchronised.extend(changed);
        }
        self.links.stale.clear();
        let changed = &mut self.links.unsynchronised;
        if !changed.is_empty() {
            changed.iter().for_each(|bytes| memory.flush(bytes.clone()));
            memory.make_runnable(changed.iter().cloned())?;
        }
        changed.clear();
        Ok(())
    }

    /// Gives the bytes that it has changed.
    fn write_site(&self, place: Place, memory: &CodeMemory) -> Result<Vec<Range<usize>>, Error> {
        let Some(Link { branch, veneer, lead, state }) = self.links.sites.get(&place) else {
            return Ok(Vec::new());
        };
        let target = match (*state, lead) {
            (State::Declared, _) => return Ok(Vec::new()),
            (State::Ahead(target), _) | (_, &Lead::Host(target)) => target,
            (_, Lead::Body(body)) => self.start(body.slot),
            (_, Lead::Entry(entry)) => {
                Some(entry.word()).filter(|it| it.0 != 0).unwrap_or_else(no_body::address)
            }
        };
        let near =
            branch.to(target.0).or_else(|| branch.to(veneer.0)).expect("the veneer is in reach");
        let (word, field) = (veneer.0 + VENEER_LEN / 2 - self.base.0, branch.field - self.base.0);
        // SAFETY: the region declared both, and the ledger's lock keeps other stores and the free away.
        let changed = unsafe {
            // Even for a near target. A core may see these two stores in either order, and so must find no
            // target in the veneer that is older than the last.
            memory.replace(word, &target.0.to_ne_bytes())? | memory.replace(field, &near)?
        };
        Ok(if changed {
            vec![word..word + VENEER_LEN / 2, field..field + near.len()]
        } else {
            Vec::new()
        })
    }
}
