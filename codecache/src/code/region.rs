//! Reserving room for a body, and writing it.

use super::entry::Entry;
use crate::cache::{CodeCache, tell_pause};
use crate::config::Reclaimer;
use crate::error::Error;
use crate::space::{Extent, GRANULE};
use crate::symbol::Symbol;
use crate::table::{Attachment, BodyId, Life};
use stackwalk::{Carrier, CodeAddr, Pause, PauseKind};
use std::fmt;
use std::time::Instant;

const MAX_ALIGN: usize = 4096;

/// Room for one body, at its final address. [Publish](CodeCache::publish) it, or drop it to give the
/// room back.
pub struct Region {
    pub(crate) cache: CodeCache,
    pub(crate) body: BodyId,
    pub(crate) extent: Extent,
    pub(crate) len: usize,
    pub(crate) tag: u64,
    pub(crate) symbol: Option<Symbol>,
    pub(crate) attachments: Vec<Attachment>,
    /// Set once the ledger has taken over.
    pub(crate) published: bool,
}

impl CodeCache {
    /// Reserves `len` bytes, aligned to `align` and to at least 32.
    ///
    /// If there is no room it runs a cycle, then [evicts](crate::Entry::set_evictable) cold code,
    /// and then fails with [`Error::Full`]. It also runs a cycle that is
    /// [due](crate::Config::threshold). So it is a safepoint.
    ///
    /// Such a cycle waits for every carrier, up to the [deadline](crate::Config::deadline). If it
    /// fails and there is no room, the error is the cycle's.
    pub fn reserve(&self, len: usize, align: usize) -> Result<Region, Error> {
        self.shared.memory.ensure_not_forked()?;
        if !align.is_power_of_two() || align > MAX_ALIGN {
            return Err(Error::Alignment(align));
        }
        let capacity = self.shared.config.capacity;
        let full = || Error::Full { requested: len, capacity };
        if len >= capacity {
            return Err(full());
        }
        // One byte more, so that a return address just past the code is in no other body.
        let size = (len + 1).next_multiple_of(GRANULE);
        let (body, extent) = self.find_room(size, align)?.ok_or_else(full)?;
        Ok(Region {
            cache: self.clone(),
            body,
            extent,
            len,
            tag: 0,
            symbol: None,
            attachments: Vec::new(),
            published: false,
        })
    }

    fn find_room(&self, size: usize, align: usize) -> Result<Option<(BodyId, Extent)>, Error> {
        let shared = &*self.shared;
        let mut ledger = shared.ledger.lock();
        if shared.config.reclaimer == Reclaimer::Off {
            return Ok(ledger.reserve(size, align));
        }
        let overdue = shared.cycle_is_due(&ledger) && !shared.demand.request();
        if !overdue && let Some(room) = ledger.reserve(size, align) {
            return Ok(Some(room));
        }
        drop(ledger);

        let began = Instant::now();
        let room = self.make_room(size, align);
        if let Some(carrier) = Carrier::current() {
            let pause = Pause::since(began, carrier.id(), PauseKind::Space);
            tell_pause(&shared.config.observers, pause);
        }
        room
    }

    #[cold]
    fn make_room(&self, size: usize, align: usize) -> Result<Option<(BodyId, Extent)>, Error> {
        let mut freed_before_evicting = None;
        loop {
            let cycle = self.reclaim();
            let mut ledger = self.shared.ledger.lock();
            if let Some(room) = ledger.reserve(size, align) {
                return Ok(Some(room));
            }
            cycle?;
            // If stacks held all that was just evicted, evicting more would only lose hot code.
            let freed = Some(ledger.stats.freed);
            let evicted = freed != freed_before_evicting && ledger.evict(size);
            drop(ledger);
            if !evicted && !self.registry().run_last_resorts() {
                return Ok(None);
            }
            freed_before_evicting = freed;
        }
    }
}

impl Region {
    /// The name that the body will have.
    pub fn body(&self) -> BodyId {
        self.body
    }

    /// The address at which the code will run.
    pub fn address(&self) -> CodeAddr {
        self.cache.shared.memory.address(self.extent.offset)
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
        // SAFETY: the bytes lie in our extent, to which nothing leads yet.
        unsafe { self.cache.shared.memory.write(self.extent.offset + offset, bytes) }
    }

    /// Keeps `data` until the body is freed, and then drops it, outside every lock of the cache.
    ///
    /// Data that holds the cache, as an [`Entry`] or [`Pin`](crate::Pin) does, keeps it
    /// mapped until then.
    pub fn attach(&mut self, data: impl Send + 'static) {
        self.attachments.push(Box::new(data));
    }

    /// Sets the word that [`CodeCache::lookup`] gives with the body.
    pub fn tag(&mut self, tag: u64) {
        self.tag = tag;
    }

    /// Describes the body for observers and [`CodeCache::symbol`].
    pub fn describe(&mut self, symbol: Symbol) {
        self.symbol = Some(symbol);
    }

    /// Declares that this body calls `callee` directly, and gives the address to call. The callee
    /// then lives at least as long as this body; retired bodies that only call each other are freed
    /// together.
    ///
    /// The callee may be retired, or another region. Publish such regions in one
    /// [`Batch`](crate::Batch).
    pub fn calls(&mut self, callee: BodyId) -> Result<CodeAddr, Error> {
        let mut ledger = self.cache.shared.ledger.lock();
        let offset = ledger.find(callee)?.extent.offset;
        ledger.add_edge(self.body.slot, callee.slot);
        Ok(self.cache.shared.memory.address(offset))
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
        assert!(self.cache.is(&entry.owner.cache), "the entry is of another cache");
        let mut ledger = self.cache.shared.ledger.lock();
        ledger.add_cell_user(self.body.slot, &entry.owner.state);
        entry.expect_machine_calls(&mut ledger);
        entry.cell().address()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let shared = &*self.cache.shared;
        if self.published || shared.memory.ensure_not_forked().is_err() {
            return;
        }
        // As when a cycle frees a body, reuse is safe even if the traps cannot be written.
        // SAFETY: the extent is still ours, and nothing leads to it.
        let _ = unsafe { shared.memory.fill_with_traps(self.extent.range()) };
        let mut ledger = shared.ledger.lock();
        let slot = self.body.slot;
        debug_assert_eq!(ledger[slot].life, Life::Reserved);
        ledger.cut_edges(slot);
        if ledger[slot].callers > 0 {
            // Another body still names this slot.
            ledger.abandon(slot);
        } else {
            let _none_until_published = ledger.erase(slot);
            ledger.release_empty_pages(&shared.memory);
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
