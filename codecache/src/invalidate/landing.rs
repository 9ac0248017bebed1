//! What a runtime says of a body's calls, and what a frame learns as it lands.

use crate::body::BodyId;
use crate::code::{CodeCache, Region};
use crate::error::Error;
use crate::ledger::Attachment;
use crate::sites::Site;
use stackwalk::{CodeAddr, ReturnAddr, Walker};
use std::fmt;

/// Where a body's frames go on once it is [invalidated](crate::CodeCache::invalidate). Give it to
/// [`Region::land_at`](crate::Region::land_at).
///
/// A call that would have returned into the body *calls* the landing instead. The stack pointer, the frame
/// pointer and every other register are as the callee left them, results included, but for what any call does: on
/// x86-64 a return address has been pushed, and on aarch64 it is in `x30`. [`landed`](crate::CodeCache::landed) turns
/// that address into the body and the site. The landing must not return to it. It finishes the frame's work, and
/// then leaves the frame as the body's epilogue would have.
pub struct Landing {
    address: CodeAddr,
    sites: Vec<(usize, u64)>,
    attachments: Vec<Attachment>,
}

impl Landing {
    /// A landing with no sites yet. Code outside the cache at `address` must outlive every frame of the body.
    pub fn new(address: CodeAddr) -> Self {
        Self { address, sites: Vec::new(), attachments: Vec::new() }
    }

    /// Declares the call that returns to `return_offset` bytes past the body's start, with a word of yours. A frame in
    /// any other call cannot land, and keeps the body.
    pub fn site(&mut self, return_offset: usize, data: u64) -> &mut Self {
        self.sites.push((return_offset, data));
        self
    }

    /// Keeps `data` until the body has been freed and its last frame has gone, and then drops it, outside every lock
    /// of the cache. A site's word may point into it.
    pub fn attach(&mut self, data: impl Send + 'static) -> &mut Self {
        self.attachments.push(Box::new(data));
        self
    }

    /// Its sites in order, for a body of `len` bytes.
    fn sorted_sites(&mut self, len: usize) -> Result<Box<[Site]>, Error> {
        self.sites.sort_unstable();
        let mut last = 0;
        let check = |&(offset, data)| {
            let reason = match std::mem::replace(&mut last, offset) {
                _ if offset == 0 || offset > len => "no call in the region returns there",
                before if before == offset => "it has been declared twice",
                _ => return Ok(Site { offset: offset as u32, data }),
            };
            Err(Error::Declaration { what: "a landing's site", offset, reason })
        };
        self.sites.iter().map(check).collect()
    }
}

impl Region {
    /// Says where this body's frames go on if it is [invalidated](crate::CodeCache::invalidate), in place of any
    /// landing given before. By publishing you promise that the landing can do so from each of its sites.
    ///
    /// A landing in a body of this cache lives for as long as a frame may reach it. If that body has yet to be
    /// published, also declare it with [`calls`](Self::calls).
    ///
    /// # Errors
    /// [`Error::NotPrecise`] without [`Walker::Precise`], [`Error::ShadowStack`], or [`Error::Declaration`] for a site
    /// where there can be none.
    pub fn land_at(&mut self, mut landing: Landing) -> Result<(), Error> {
        let store = &self.core.store;
        if store.config.walker != Walker::Precise {
            return Err(Error::NotPrecise("a landing"));
        } else if stackwalk::internal::has_shadow_stack() {
            return Err(Error::ShadowStack);
        }
        let landable = landing.sorted_sites(self.len)?;
        if let Some(found) = store.index.lookup(landing.address) {
            self.calls(found.body)?;
        }
        let sites = self.sites_mut();
        (sites.landing, sites.landable) = (landing.address, landable);
        *sites.attachments.lock() = landing.attachments;
        Ok(())
    }
}

impl fmt::Debug for Landing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Landing").field("address", &self.address).field("sites", &self.sites))
            .finish_non_exhaustive()
    }
}

/// Where a frame that has reached its [`Landing`] came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Landed {
    /// The invalidated body. It may have been freed.
    pub body: BodyId,
    /// That body's [tag](crate::Region::tag).
    pub tag: u64,
    /// Where in it the call would have returned to.
    pub offset: usize,
    /// The word given for that [site](Landing::site).
    pub data: u64,
}

impl CodeCache {
    /// Tells a [`Landing`] where its frame came from, given its own return address. It takes no lock.
    /// Gives `None` for an address that is in no pad.
    ///
    /// # Safety
    /// That address is still on the caller's stack. Either the caller has reached no safepoint since the landing
    /// was called, or an anchor shows that call to walkers. What the site's word points at lives no longer than that.
    #[inline]
    pub unsafe fn landed(&self, return_addr: ReturnAddr) -> Option<Landed> {
        let index = &self.core.store.index;
        let pads = index.lookup(return_addr.call_site())?;
        // SAFETY: the frame keeps its pads.
        let sites = unsafe { index.sites(pads.body.slot) }?;
        let Site { offset, data } = sites.of_pad(pads, return_addr)?;
        Some(Landed { body: sites.body, tag: pads.tag, offset: offset as usize, data })
    }
}
