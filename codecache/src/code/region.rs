//! Reserving room for a body, and writing it.

use super::entry::Entry;
use crate::body::{BodyId, Location};
use crate::error::Error;
use crate::invalidate::Landing;
use crate::reclaim::Core;
use crate::sites::Sites;
use crate::space::{Extent, GRANULE};
use crate::store::Written;
use crate::symbol::Symbol;
use crate::table::{Attachment, SiteData};
use crate::unwinder::resolve_eh_frame;
use stackwalk::sync::forks;
use stackwalk::{CodeAddr, Walker};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::{fmt, slice};

const MAX_ALIGN: usize = 4096;

/// Room for one body, at its final address. [Publish](crate::CodeCache::publish) it, or drop it to give the
/// room back.
pub struct Region {
    pub(crate) core: Arc<Core>,
    pub(super) body: BodyId,
    pub(super) extent: Extent,
    pub(crate) len: usize,
    pub(super) tag: u64,
    pub(super) symbol: Option<Arc<Symbol>>,
    pub(super) attachments: Vec<Attachment>,
    pub(crate) site_data: Option<Box<SiteData>>,
    /// The end of each patchable site, veneer and word, by its start.
    pub(crate) declared: BTreeMap<usize, usize>,
    /// In a cache with no writable view, what `bytes_mut` lends. It is copied in on publishing.
    pub(super) staged: Option<Vec<u8>>,
    /// Set once the ledger has taken over.
    pub(super) published: bool,
    pub(super) forks_before: u32,
}

impl Region {
    pub(crate) fn reserve(core: &Arc<Core>, len: usize, align: usize) -> Result<Self, Error> {
        core.store.memory.ensure_not_forked()?;
        if !align.is_power_of_two() || align > MAX_ALIGN {
            return Err(Error::Alignment(align));
        }
        let room = if len < core.store.config.capacity {
            core.find_room(size_for(len), align)?
        } else {
            None
        };
        let (body, extent) = room.ok_or_else(|| core.refuse(len))?;
        let region = Self {
            core: core.clone(),
            body,
            extent,
            len,
            tag: 0,
            symbol: None,
            attachments: Vec::new(),
            site_data: None,
            declared: BTreeMap::new(),
            staged: None,
            published: false,
            forks_before: forks(),
        };
        core.store.memory.commit(extent.range()).map(|()| region)
    }

    pub(super) fn written(&self) -> Written<'_> {
        let Self { body, extent, len, tag, .. } = *self;
        let (symbol, sites) = (self.symbol.as_ref(), self.site_data.as_ref().map(|it| &*it.sites));
        Written {
            location: Location { body, start: self.address(), len, tag },
            extent,
            symbol,
            sites,
        }
    }

    /// Once the code has been written. Unless the cache is unwindable, what cannot be used is left as it is.
    pub(super) fn resolve_unwind_info(&mut self) -> Result<(), Error> {
        let (store, location) = (&self.core.store, self.written().location);
        let Some(symbol) = self.symbol.as_mut().filter(|it| it.has_unwind_info()) else {
            return Ok(());
        };
        // SAFETY: nothing leads to the body yet, and `self` is borrowed.
        let resolved = unsafe { resolve_eh_frame(symbol, location, &store.memory) };
        if !store.config.unwindable {
            return Ok(());
        } else if self.site_data.as_ref().is_some_and(|it| !it.sites.landable.is_empty()) {
            store.registry.wake_before_unwinding();
        }
        resolved
    }

    /// The name that the body will have.
    pub fn body(&self) -> BodyId {
        self.body
    }

    /// The address at which the code will run.
    pub fn address(&self) -> CodeAddr {
        self.core.store.memory.address(self.extent.offset)
    }

    /// Copies `bytes` to `offset` bytes past the region's start.
    ///
    /// # Panics
    /// If they would end past the length reserved.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        assert!(
            offset <= self.len && bytes.len() <= self.len - offset,
            "{} bytes at offset {offset} do not fit a region of {}",
            bytes.len(),
            self.len
        );
        if let Some(staged) = &mut self.staged {
            staged[offset..][..bytes.len()].copy_from_slice(bytes);
            return Ok(());
        }
        // SAFETY: the bytes lie in our extent, to which nothing leads yet.
        unsafe { self.core.store.memory.write(self.extent.offset + offset, bytes) }
    }

    /// The region's bytes, for an assembler that emits in place. They stay where they are until the region
    /// is published or dropped, so a pointer to them may be kept meanwhile.
    ///
    /// They are not at [`address`](Self::address), where the code runs: assemble for that.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8], Error> {
        let memory = &self.core.store.memory;
        memory.ensure_not_forked()?;
        if let Some(start) = memory.writable(self.extent.offset) {
            // SAFETY: the bytes lie in our extent, to which nothing leads yet, and `self` is borrowed.
            return Ok(unsafe { slice::from_raw_parts_mut(start.as_ptr(), self.len) });
        }
        let written = std::ptr::with_exposed_provenance(self.address().0);
        // SAFETY: executable memory is readable, and only we write these bytes.
        Ok(self
            .staged
            .get_or_insert_with(|| unsafe { slice::from_raw_parts(written, self.len) }.to_vec()))
    }

    /// Keeps only the first `len` bytes, and gives back the room of the rest: for code whose length is known
    /// only once it has been written.
    ///
    /// # Panics
    /// If the region is shorter than that, or a site or a word has been declared in the rest.
    pub fn truncate(&mut self, len: usize) {
        assert!(len <= self.len, "a region of {} bytes cannot grow to {len}", self.len);
        let end = self.declared_len();
        assert!(
            end <= len,
            "a region with a declaration up to offset {end} cannot shrink to {len}"
        );
        let (store, size) = (&self.core.store, size_for(len));
        self.len = len;
        self.staged.iter_mut().for_each(|staged| staged.truncate(len));
        if size < self.extent.size && store.memory.ensure_not_forked().is_ok() {
            // As in `drop`, reuse is safe even if the traps cannot be written.
            // SAFETY: the bytes lie in our extent, to which nothing leads yet.
            let _ = unsafe {
                store.memory.fill_with_traps(self.extent.offset + size..self.extent.range().end)
            };
            self.extent = store.ledger.lock().shrink(self.body.slot, size);
        }
    }

    /// Where its last declaration ends. The C API asks before it truncates.
    #[doc(hidden)]
    pub fn declared_len(&self) -> usize {
        let last_site = self.site_data.as_ref().map_or(0, |it| it.sites.end());
        self.declared.last_key_value().map_or(0, |(_, &end)| end).max(last_site)
    }

    /// Keeps `data` until the body is freed, and then drops it, outside every lock of the cache.
    ///
    /// Data that holds the cache, as an [`Entry`] or [`Pin`](crate::Pin) does, keeps it
    /// mapped until then.
    pub fn attach(&mut self, data: impl Send + 'static) {
        self.attachments.push(Box::new(data));
    }

    /// Sets the word that [`CodeCache::lookup`](crate::CodeCache::lookup) gives with the body.
    pub fn tag(&mut self, tag: u64) {
        self.tag = tag;
    }

    /// Describes the body for observers and [`CodeCache::symbol`](crate::CodeCache::symbol).
    pub fn describe(&mut self, symbol: Symbol) {
        self.symbol = Some(Arc::new(symbol));
    }

    /// Says where this body's frames go on if it is [invalidated](crate::CodeCache::invalidate), in place of any
    /// landing given before. By publishing you promise that the landing can do so from each of its sites.
    ///
    /// A landing in a body of this cache lives for as long as a frame may reach it. If that body has yet to be
    /// published, also declare it with [`calls`](Self::calls).
    ///
    /// # Errors
    /// [`Error::NotPrecise`] without [`Walker::Precise`], or [`Error::Declaration`] for a site where there can be none.
    pub fn land_at(&mut self, mut landing: Landing) -> Result<(), Error> {
        let store = &self.core.store;
        if store.config.walker != Walker::Precise {
            return Err(Error::NotPrecise("a landing"));
        }
        let landable = landing.sorted_sites(self.len)?;
        if let Some(found) = store.index.lookup(landing.address) {
            self.calls(found.body)?;
        }
        let (sites, attachments) = self.sites_mut();
        (sites.landing, sites.landable, *attachments) =
            (landing.address, landable, landing.attachments);
        Ok(())
    }

    /// What it has said of its calls, and the attachments of its landing.
    pub(crate) fn sites_mut(&mut self) -> (&mut Sites, &mut Vec<Attachment>) {
        let none = || SiteData {
            sites: Arc::new(Sites::none(self.body)),
            attachments: Vec::new(),
            diversion: None,
        };
        let data = self.site_data.get_or_insert_with(|| Box::new(none()));
        (Arc::get_mut(&mut data.sites).expect("only pads share them"), &mut data.attachments)
    }

    /// Declares that this body calls `callee` directly, and gives the address to call. The callee
    /// then lives at least as long as this body; retired bodies that only call each other are freed
    /// together.
    ///
    /// The callee may be retired, or another region. Publish such regions in one
    /// [`Batch`](crate::Batch).
    pub fn calls(&mut self, callee: BodyId) -> Result<CodeAddr, Error> {
        self.core.store.ledger.lock().add_edge(self.body.slot, callee)
    }

    /// Declares that this body loads and calls the cell of `entry`, and gives that cell's address.
    ///
    /// The cell then lives at least as long as this body. If the entry is dropped first, its last
    /// body stays callable through the cell for that long too. A call that finds neither a body nor a
    /// [fallback](Entry::set_fallback) there aborts, with a message that names the entry.
    ///
    /// # Panics
    /// If `entry` is of another cache.
    pub fn calls_through<F>(&mut self, entry: &Entry<F>) -> *const usize {
        let entry = entry.state_in(&self.core);
        self.core.store.change(|ledger| ledger.add_cell_user(self.body.slot, entry));
        entry.address()
    }
}

/// One byte more, so that a return address just past the code is in no other body.
fn size_for(len: usize) -> usize {
    (len + 1).next_multiple_of(GRANULE)
}

impl Drop for Region {
    fn drop(&mut self) {
        let store = &self.core.store;
        if self.published || store.memory.ensure_not_forked().is_err() {
            return;
        }
        // As when a cycle frees a body, reuse is safe even if the traps cannot be written.
        // SAFETY: the extent is still ours, and nothing leads to it.
        let _ = unsafe { store.memory.fill_with_traps(self.extent.range()) };
        store.ledger.lock().cancel(self.body, &store.memory);
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Region").field("body", &self.body).field("address", &self.address()))
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}
