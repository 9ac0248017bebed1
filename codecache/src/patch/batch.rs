//! Changing sites and words.

use super::declare::{CallSite, DataWord, Target};
use crate::error::Error;
use crate::reclaim::Core;
use crate::table::Lead;
use std::fmt;
use std::sync::Arc;

/// Changes to published code, made together for the price of one system call.
#[must_use = "patches do nothing until they are applied"]
pub struct Patches<'a> {
    core: &'a Arc<Core>,
    /// Each target keeps its entry open until then.
    sites: Vec<(CallSite, Lead, Target)>,
    words: Vec<(DataWord, u64)>,
}

impl<'a> Patches<'a> {
    pub(crate) fn new(core: &'a Arc<Core>) -> Self {
        Self { core, sites: Vec::new(), words: Vec::new() }
    }

    /// Points `site` at `target`. What it led to goes once no core can still be on its way there.
    ///
    /// # Safety
    /// The site's call is sound with that target. A host's code outlives every call of it.
    ///
    /// # Panics
    /// If `target` is an entry of another cache.
    pub unsafe fn point(&mut self, site: CallSite, target: impl Into<Target>) -> &mut Self {
        let target = target.into();
        self.sites.push((site, target.lead(self.core), target));
        self
    }

    /// Changes `word`. The cache does not follow it: a body's address in it needs a [`Pin`](crate::Pin).
    ///
    /// # Safety
    /// The code keeps [the contract](crate#the-contract) with that value, whichever of these changes it has seen.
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
        let store = &self.core.store;
        store.memory.ensure_not_forked()?;
        store.change(|ledger| {
            let bodies = sites
                .iter()
                .map(|(site, ..)| site.body)
                .chain(words.iter().map(|(word, _)| word.body));
            bodies.into_iter().try_for_each(|body| ledger.is_patchable(body).map(drop))?;
            sites.iter().try_for_each(|(_, lead, _)| ledger.check_lead(lead))?;

            for &(DataWord { body, offset }, value) in &words {
                if ledger.is_patchable(body)? {
                    ledger.set_word((body.slot, offset), value, &store.memory)?;
                }
            }
            for (CallSite { body, offset }, lead, _) in &sites {
                if ledger.is_patchable(*body)? {
                    ledger.point_site((body.slot, *offset), lead.clone());
                }
            }
            ledger.patch_code(&store.memory)
        })
    }
}

impl fmt::Debug for Patches<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sites = self.sites.iter().map(|(site, _, target)| (site, target));
        f.debug_list().entries(sites).entries(&self.words).finish()
    }
}
