//! What a runtime says of a body's calls, and what a frame learns as it lands.

use super::arch;
use super::handler::{Finisher, LandedFrame, Plan, Register};
use crate::body::BodyId;
use crate::code::{CodeCache, Region};
use crate::error::Error;
use crate::ledger::Attachment;
use crate::sites::{Site, Sites};
use crate::store::Store;
use stackwalk::{CodeAddr, ReturnAddr, Walker};
use std::fmt;

/// Where a body's frames go on once it is [invalidated](crate::CodeCache::invalidate). Give it to
/// [`Region::land_at`](crate::Region::land_at).
pub struct Landing {
    plan: Plan,
    sites: Vec<(usize, u64)>,
    attachments: Vec<Attachment>,
}

impl Landing {
    /// A landing with no sites yet, which calls `handler` for each frame in place of returning into it.
    ///
    /// The handler finishes the frame's work, and puts its result in the registers. The landing then restores those that
    /// the body [saves](Self::saves), and returns to the body's caller through the frame record. That record must be the
    /// first thing that the prologue pushes.
    ///
    /// Meanwhile the frame is anchored. So the handler may reach safepoints, park, call compiled code and unwind, and a
    /// collector keeps the slots of the site's [stack map](Region::stack_map) current.
    pub fn calling(handler: impl Fn(&mut LandedFrame<'_>) + Send + Sync + 'static) -> Self {
        Self::finished_by(Finisher::Handler(Box::new(handler)))
    }

    /// A landing with no sites yet, which is machine code of yours. If that lies outside the cache, it must outlive every
    /// frame of the body.
    ///
    /// A call that would have returned into the body *calls* `address` instead. The stack pointer, the frame
    /// pointer and every other register are as the callee left them, results included, but for what any call does: on
    /// x86-64 a return address has been pushed, and on aarch64 it is in `x30`. [`landed`](crate::CodeCache::landed) turns
    /// that address into the body and the site. The landing must not return to it. It finishes the frame's work, and
    /// then leaves the frame as the body's epilogue would have.
    ///
    /// Any registers that the body [saves](Self::saves) have been restored by then, at the cost of `x16` and `x17` on aarch64.
    pub fn new(address: CodeAddr) -> Self {
        Self::finished_by(Finisher::Code(address))
    }

    fn finished_by(finisher: Finisher) -> Self {
        let plan = Plan { finisher, saved: Vec::new(), replaces_frame: false };
        Self { plan, sites: Vec::new(), attachments: Vec::new() }
    }

    /// Says that the body's prologue saves `register` at `offset` bytes from the frame pointer, so that the landing gives
    /// it back to the body's caller. Sixteen bytes are read for a vector register.
    pub fn saves(&mut self, register: Register, offset: i32) -> &mut Self {
        self.plan.saved.push((register, offset));
        self
    }

    /// Hides the frame from walks, backtraces and scans while the handler runs, for an interpreter that shows a frame of
    /// its own in that place. The handler must then copy the frame's references before its first safepoint. A walk
    /// finds only a [word](stackwalk::Frame::Word), which keeps the body's pads.
    pub fn replaces_frame(&mut self) -> &mut Self {
        self.plan.replaces_frame = true;
        self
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

    /// Drops the sites for which `moved` gives no new offset.
    #[cfg(feature = "cranelift")]
    pub(crate) fn move_sites(&mut self, moved: impl Fn(usize) -> Option<usize>) {
        self.sites.retain_mut(|(offset, _)| moved(*offset).map(|new| *offset = new).is_some());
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
    /// or a saved register where there can be none.
    pub fn land_at(&mut self, mut landing: Landing) -> Result<(), Error> {
        let store = &self.core.store;
        if store.config.walker != Walker::Precise {
            return Err(Error::NotPrecise("a landing"));
        } else if stackwalk::internal::has_shadow_stack() {
            return Err(Error::ShadowStack);
        }
        let landable = landing.sorted_sites(self.len)?;
        let Landing { plan, attachments, .. } = landing;
        plan.check().map_err(|reason| Error::Declaration {
            what: "a saved register",
            offset: 0,
            reason,
        })?;
        if let Finisher::Code(address) = plan.finisher
            && let Some(found) = store.index.lookup(address)
        {
            self.calls(found.body)?;
        }
        let (sites, ours) = (self.sites_mut(), CodeAddr(arch::landing as *const () as usize));
        sites.landable = landable;
        (sites.finisher, sites.landing, sites.plan) = match plan.finisher {
            Finisher::Code(address) if plan.saved.is_empty() => (address, address, None),
            Finisher::Code(address) => (address, ours, Some(Box::new(plan) as _)),
            Finisher::Handler(_) => (ours, ours, Some(Box::new(plan) as _)),
        };
        *sites.attachments.lock() = attachments;
        Ok(())
    }
}

impl fmt::Debug for Landing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Landing").field("sites", &self.sites).finish_non_exhaustive()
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
    /// Tells a [landing in machine code](Landing::new) where its frame came from, given its own return address. It takes no lock.
    /// Gives `None` for an address that is in no pad.
    ///
    /// # Safety
    /// That address is still on the caller's stack. Either the caller has reached no safepoint since the landing
    /// was called, or an anchor shows that call to walkers. What the site's word points at lives no longer than that.
    #[inline]
    pub unsafe fn landed(&self, return_addr: ReturnAddr) -> Option<Landed> {
        // SAFETY: the caller promises the same.
        unsafe { find_landed(&self.core.store, return_addr) }.map(|(landed, _)| landed)
    }
}

/// # Safety
/// As for [`CodeCache::landed`], for as long as the sites are used.
#[inline]
pub(super) unsafe fn find_landed(
    store: &Store,
    return_addr: ReturnAddr,
) -> Option<(Landed, &Sites)> {
    let pads = store.index.lookup(return_addr.call_site())?;
    // SAFETY: the frame keeps its pads.
    let sites = unsafe { store.index.sites(pads.body.slot) }?;
    let Site { offset, data } = sites.of_pad(pads, return_addr)?;
    Some((Landed { body: sites.body, tag: pads.tag, offset: offset as usize, data }, sites))
}
