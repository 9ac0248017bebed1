//! Reserving room for a body, and writing it.

use super::entry::Entry;
use crate::body::{BodyId, Location};
use crate::error::Error;
use crate::ledger::{Attachment, Callee, EntryState};
use crate::reclaim::{Core, MakeRoom, Request};
use crate::sites::Sites;
use crate::space::{Extent, GRANULE};
use crate::store::Written;
use crate::symbol::Symbol;
use crate::unwinder::{has_unwind_info, resolve_eh_frame};
use stackwalk::CodeAddr;
use stackwalk::internal::prefetch;
use stackwalk::sync::forks;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::{fmt, slice};

const MAX_ALIGN: usize = 4096;
const PREFETCHED_BYTES: usize = 1024;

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
    /// Dropped after the others, which may use them.
    pub(crate) last_attachments: Vec<Attachment>,
    pub(super) sites: Option<Arc<Sites>>,
    /// The end of each patchable site, veneer and word, by its start.
    pub(crate) declared: BTreeMap<usize, usize>,
    /// Whether `bytes_mut` has lent a copy, which is written to the code on publishing.
    pub(super) is_staged: bool,
    /// Set once the ledger has taken over.
    pub(super) published: bool,
    pub(super) forks_before: u32,
}

impl Region {
    pub(crate) fn reserve(
        core: &Arc<Core>,
        len: usize,
        align: usize,
        make_room: MakeRoom,
    ) -> Result<Self, Error> {
        Self::check_alignment(align)?;
        let size = size_for(len.min(core.store.config.capacity));
        let (body, extent) = core.find_room(Request { len, size, align }, make_room)?;
        // Memory that is reused has long left the processor's cache. So its misses overlap, and do not come one by one.
        let first = extent.offset..extent.offset + extent.size.min(PREFETCHED_BYTES);
        core.store.index.prefetch(body.slot, first.clone());
        let lent = core.store.memory.writable(0).addr().get();
        first.step_by(64).for_each(|offset| prefetch(lent + offset));
        let region = Self {
            core: core.clone(),
            body,
            extent,
            len,
            tag: 0,
            symbol: None,
            attachments: Vec::new(),
            last_attachments: Vec::new(),
            sites: None,
            declared: BTreeMap::new(),
            is_staged: false,
            published: false,
            forks_before: forks(),
        };
        core.store.memory.commit(extent.range()).map(|()| region)
    }

    pub(crate) fn check_alignment(align: usize) -> Result<(), Error> {
        (align.is_power_of_two() && align <= MAX_ALIGN).then_some(()).ok_or(Error::Alignment(align))
    }

    /// Its bytes, as offsets in the cache's memory.
    pub(super) fn bytes(&self) -> std::ops::Range<usize> {
        self.extent.offset..self.extent.offset + self.len
    }

    fn location(&self) -> Location {
        Location { body: self.body, start: self.address(), len: self.len, tag: self.tag }
    }

    pub(super) fn written<'a>(&'a self, entry: Option<&'a EntryState>) -> Written<'a> {
        let (symbol, sites, is_patchable) =
            (self.symbol.as_ref(), self.sites.as_ref(), !self.declared.is_empty());
        Written {
            location: self.location(),
            extent: self.extent,
            entry,
            symbol,
            sites,
            is_patchable,
        }
    }

    /// Once the code has been written. Unless the cache is unwindable, what cannot be used is left as it is.
    pub(super) fn resolve_unwind_info(&mut self) -> Result<(), Error> {
        let (store, location) = (&self.core.store, self.location());
        let Some(symbol) = self.symbol.as_mut().filter(|it| has_unwind_info(it)) else {
            return Ok(());
        };
        // SAFETY: nothing leads to the body yet, and `self` is borrowed.
        let resolved = unsafe { resolve_eh_frame(symbol, location, &store.memory) };
        if store.config.unwindable { resolved } else { Ok(()) }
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
        if self.is_staged {
            self.bytes_mut()?[offset..][..bytes.len()].copy_from_slice(bytes);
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
        memory.commit(self.extent.range())?;
        if !std::mem::replace(&mut self.is_staged, memory.is_staged()) {
            // SAFETY: only we write these bytes.
            unsafe { memory.stage(self.bytes()) };
        }
        // SAFETY: the bytes lie in our extent, to which nothing leads yet, and `self` is borrowed.
        Ok(unsafe {
            slice::from_raw_parts_mut(memory.writable(self.extent.offset).as_ptr(), self.len)
        })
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
        if size < self.extent.size {
            // As when a body is freed, reuse is safe even if the traps cannot be written.
            // SAFETY: the bytes lie in our extent, to which nothing leads yet.
            let _ = unsafe {
                store.memory.fill_with_traps(self.extent.offset + size..self.extent.range().end)
            };
            self.extent = store.space.shrink(self.extent, size);
            store.ledger.lock().resize(self.body.slot, self.extent);
        }
    }

    /// Where its last declaration ends. The C API asks before it truncates.
    #[doc(hidden)]
    pub fn declared_len(&self) -> usize {
        let last_site = self.sites.as_ref().map_or(0, |it| it.end());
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

    /// What it has said of its calls.
    pub(crate) fn sites_mut(&mut self) -> &mut Sites {
        let sites = self.sites.get_or_insert_with(|| Arc::new(Sites::none(self.body)));
        Arc::get_mut(sites).expect("they are shared only once it is published")
    }

    /// Declares that this body calls `callee` directly, and gives the address to call. The callee
    /// then lives at least as long as this body; retired bodies that only call each other are freed
    /// together.
    ///
    /// The callee may be retired, or another region. Publish such regions in one
    /// [`Batch`](crate::Batch).
    pub fn calls(&mut self, callee: BodyId) -> Result<CodeAddr, Error> {
        let mut ledger = self.core.store.ledger.lock();
        ledger.find_callable(callee)?;
        ledger.add_call(self.body.slot, None, &Callee::Body(callee.slot));
        Ok(ledger.start(callee.slot))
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
        self.core
            .store
            .change(|ledger| ledger.add_call(self.body.slot, None, &Callee::Entry(entry.clone())));
        entry.address()
    }
}

/// One byte more, so that a return address just past the code is in no other body.
fn size_for(len: usize) -> usize {
    (len + 1).next_multiple_of(GRANULE)
}

impl Drop for Region {
    fn drop(&mut self) {
        if !self.published {
            self.core.store.cancel(self.body);
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Region").field("body", &self.body).field("address", &self.address()))
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}
