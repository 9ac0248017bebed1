//! Changing sites and words.

use super::declare::{CallSite, DataWord, Target};
use super::table::{Patching, State, Table};
use crate::code::CodeCache;
use crate::error::Error;
use crate::ledger::{Ledger, Place};
use crate::reclaim::Core;
use stackwalk::internal::undisturbed;
use std::fmt;
use std::sync::Arc;

/// Changes to published code, made together for the price of one system call.
#[must_use = "patches do nothing until they are applied"]
pub struct Patches<'a> {
    core: &'a Arc<Core>,
    /// Each target keeps its entry open until then.
    sites: Vec<(CallSite, Target)>,
    words: Vec<(DataWord, u64)>,
}

/// Patching.
impl CodeCache {
    /// An empty set of changes to [call sites](crate::Region::call_site) and [data words](crate::Region::data_word).
    pub fn patches(&self) -> Patches<'_> {
        Patches { core: &self.core, sites: Vec::new(), words: Vec::new() }
    }
}

impl Patches<'_> {
    /// Points `site` at `target`. What it led to goes once no core can still be on its way there.
    ///
    /// # Safety
    /// The site's call is sound with that target. A host's code outlives every call of it.
    ///
    /// # Panics
    /// If `target` is an entry of another cache.
    pub unsafe fn point(&mut self, site: CallSite, target: impl Into<Target>) -> &mut Self {
        self.sites.push((site, target.into().expect_in(self.core)));
        self
    }

    /// Changes `word`. The cache does not follow it: a body's address in it needs a [`Pin`](crate::Pin).
    ///
    /// # Safety
    /// The code keeps [the contract](crate::choosing#the-contract) with that value, whichever of these changes it has seen.
    pub unsafe fn set(&mut self, word: DataWord, value: u64) -> &mut Self {
        self.words.push((word, value));
        self
    }

    /// Makes the changes, and leaves `self` empty. A core may see them in any order meanwhile, each whole. Once this
    /// returns, every core has them all. A site or word whose body has been freed is passed over.
    ///
    /// # Errors
    /// If a body is not yet published, or a target has been freed or invalidated, nothing is changed. If a system
    /// call fails, some changes may have been made, and no old target is freed until the rest of the sites follow.
    pub fn apply(&mut self) -> Result<(), Error> {
        let (sites, words) = (std::mem::take(&mut self.sites), std::mem::take(&mut self.words));
        let (taken, store, mut set) =
            (Self { core: self.core, sites, words }, &self.core.store, Vec::new());
        undisturbed(|| {
            let outcome = taken.apply_to(&mut store.features.get::<Patching>().0.lock(), &mut set);
            store.features.used().for_each(|feature| feature.patched(store, &set));
            outcome
        })
    }

    /// Lists in `set` the words that it stores.
    fn apply_to(&self, table: &mut Table, set: &mut Vec<Place>) -> Result<(), Error> {
        let store = &self.core.store;
        let (words, _) = store.change_without_relinking(|ledger| {
            self.check(ledger)?;
            for (CallSite { body, offset }, target) in &self.sites {
                if let (place, Some(_)) = ((body.slot, *offset), ledger.find(*body)) {
                    let site = table.sites.get_mut(&place).expect("a handle names a declared site");
                    (site.destination, site.state) =
                        (target.link(self.core, ledger, place), State::Written(None));
                    table.stale.push(place);
                }
            }
            let locate = |&(word, value): &(DataWord, u64)| {
                Some((word, ledger.find(word.body)?.extent().offset + word.offset as usize, value))
            };
            Ok::<_, Error>(Vec::from_iter(self.words.iter().filter_map(locate)))
        });
        for (word, at, value) in words? {
            // SAFETY: the region declared that word, and the table's lock keeps other stores and the free away.
            if unsafe { store.memory.replace(at, &value.to_ne_bytes()) }? {
                table.unsynchronised.push(at..at + size_of::<u64>());
                set.push((word.body.slot, word.offset));
            }
        }
        table.relink(store)
    }

    fn check(&self, ledger: &Ledger) -> Result<(), Error> {
        let mut bodies =
            self.sites.iter().map(|it| it.0.body).chain(self.words.iter().map(|it| it.0.body));
        if let Some(body) =
            bodies.find(|&it| ledger.find(it).is_some_and(|it| !it.life.is_published()))
        {
            return Err(Error::Unpublished(body));
        }
        self.sites.iter().try_for_each(|(_, target)| {
            target.body().map(|body| ledger.find_runnable(body)).transpose()?;
            target.check_offset(self.core, ledger)
        })
    }
}

impl fmt::Debug for Patches<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.sites).entries(&self.words).finish()
    }
}
