//! The steps of an invalidated body, and of its pads (rule 20).
//!
//! The pads are a body that is born retired. The invalidated one counts as calling them, and each summary that
//! names it in their place counts for them too.

use super::Ledger;
use crate::body::BodyId;
use crate::body::BodySlot;
use crate::sites::Sites;
use crate::space::Extent;
use crate::table::record::{Life, SiteData};
use stackwalk::Diversion;
use std::mem;
use std::sync::Arc;

impl Ledger {
    /// Says whether it may. An observer that hears of the pads may ask again meanwhile, and is refused.
    pub(crate) fn begin_invalidation(&mut self, id: BodyId) -> bool {
        self.find_callable(id).is_ok_and(|body| {
            body.entry.as_ref().is_some_and(|it| !it.permanent)
                && !mem::replace(&mut body.awaits_pads, true)
        })
    }

    pub(crate) fn cancel_invalidation(&mut self, id: BodyId) {
        self.body_mut(id.slot).awaits_pads = false;
    }

    /// Those of a published body, if any of its frames could land.
    pub(crate) fn landable_sites(&self, slot: BodySlot) -> Option<Arc<Sites>> {
        let sites = &self.body(slot).site_data.as_ref()?.sites;
        (!sites.landable.is_empty()).then(|| sites.clone())
    }

    pub(crate) fn reserve_pads(&mut self, size: usize) -> Option<(BodyId, Extent)> {
        let extent = self.pad_allocator.allocate(size, 1)?;
        self.stats.pad_bytes += size;
        Some((self.occupy(extent), extent))
    }

    /// The caller keeps cycles from sweeping, and has [begun](Self::begin_invalidation).
    pub(crate) fn invalidate(&mut self, id: BodyId, pads: Option<(BodyId, Diversion)>) {
        self.retire(id);
        self.rank(id.slot, None);
        self.invalidated.insert(id);
        self.stats.invalidated += 1;
        // A cycle that is under way may have passed some stacks by before there was a diversion.
        let life = Life::Retired { after: self.cycle };
        let body = self.body_mut(id.slot);
        #[allow(unused_mut)]
        let mut body_life = life;
        stackwalk::plant!(EvacuateAtOnce => body_life = body.life);
        (body.is_invalidated, body.life) = (true, body_life);
        if let Some((pads, diversion)) = pads {
            let data = body.site_data.as_mut().expect("a body with pads has sites");
            let (sites, attachments) = (data.sites.clone(), mem::take(&mut data.attachments));
            body.pads = Some(pads.slot);
            let (summaries, landing) = (body.landable_summaries, sites.landing);

            let record = self.body_mut(pads.slot);
            (record.is_invalidated, record.life, record.summaries) = (true, life, summaries);
            record.site_data =
                Some(Box::new(SiteData { sites, attachments, diversion: Some(diversion) }));
            // The pads outlive the body, and with it its calls.
            let has_landing = |&callee: &BodySlot| {
                landing.0.wrapping_sub(self.start(callee).0) < self.extent(callee).size
            };
            if let Some(landing) = self.body(id.slot).callees.keys().copied().find(has_landing) {
                self.link(pads.slot, landing);
            }
            self.link(id.slot, pads.slot);
        }
        self.suspect(id.slot);
    }

    /// Comes before the addresses of `dead` are reused.
    ///
    /// # Safety
    /// They have been condemned.
    pub(crate) unsafe fn seal_diversions(&mut self, dead: &[BodyId]) {
        for id in dead {
            let Some(pads) = self.body(id.slot).pads else { continue };
            let data = self.body_mut(pads).site_data.as_mut();
            let diversion =
                data.and_then(|it| it.diversion.as_mut()).expect("pads have a diversion");
            // SAFETY: the cycle began after the invalidation, and no stack or holder has kept the body.
            unsafe { diversion.seal() };
        }
    }

    /// The invalidated bodies that could still run, after a cycle has marked.
    pub(crate) fn still_runnable(&self) -> Vec<BodyId> {
        let is_older = |life| matches!(life, Life::Retired { after } if after < self.cycle);
        let older = self.invalidated.iter().filter(|id| is_older(self.body(id.slot).life));
        let unrooted =
            older.clone().map(|id| id.slot).filter(|&it| self.body(it).is_unrooted(self.cycle));
        let dead =
            Vec::from_iter(super::unreached(unrooted.collect(), self.cycle, |it| self.body(it)));
        older.filter(|id| dead.binary_search(&id.slot).is_err()).copied().collect()
    }
}
