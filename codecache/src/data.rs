//! Writable data within reach of the code. Each block is an attachment of its body, and so goes with that.

use crate::code::Region;
use crate::error::Error;
use crate::extent::{Allocator, Extent, GRANULE};
use crate::store::{Feature, Locks};
use crate::sys::{self, Reservation};
use stackwalk::internal::undisturbed;
use stackwalk::sync::plain::Mutex;
use std::ptr::NonNull;
use std::sync::Arc;

/// Pages are made writable this many bytes at a time, and a block this large gives its pages back.
const STRIDE: usize = 64 << 10;

/// Absent until the first block.
type SharedHeap = Arc<Mutex<Option<Heap>>>;

#[derive(Default)]
pub(crate) struct Data(SharedHeap);

impl Feature for Data {
    fn freeze(&self) -> Box<dyn Locks + '_> {
        Box::new(self.0.lock())
    }
}

/// All of its free bytes are zero.
struct Heap {
    memory: Arc<Reservation>,
    allocator: Allocator,
    /// How many bytes from the start are writable.
    committed: usize,
}

impl Heap {
    fn new(memory: Arc<Reservation>) -> Self {
        let allocator = Allocator::new(Extent { offset: 0, size: memory.len() });
        Self { memory, allocator, committed: 0 }
    }

    fn allocate(&mut self, size: usize, align: usize) -> Result<Option<Extent>, Error> {
        let Some(extent) = self.allocator.allocate(size, align) else { return Ok(None) };
        let needed = extent.range().end.next_multiple_of(STRIDE);
        if self.committed < needed {
            self.memory
                .commit(self.committed..needed)
                .inspect_err(|_| self.allocator.free(extent))?;
            self.committed = needed;
        }
        Ok(Some(extent))
    }

    /// # Safety
    /// It was allocated here, and nothing uses it any more.
    unsafe fn free(&mut self, extent: Extent) {
        let (bytes, page) = (extent.range(), sys::page_size());
        let pages = bytes.start.next_multiple_of(page)..bytes.end / page * page;
        let reset = if pages.len() < STRIDE {
            Ok(false)
        } else {
            // SAFETY: the pages lie within the block.
            unsafe { self.memory.reset(pages.clone()) }
        };
        let Ok(is_reset) = reset else { return };
        let rest =
            if is_reset { [bytes.start..pages.start, pages.end..bytes.end] } else { [bytes, 0..0] };
        // SAFETY: these bytes lie within the block.
        rest.iter().for_each(|it| unsafe { self.memory.at(it.start).write_bytes(0, it.len()) });
        self.allocator.free(extent);
    }
}

struct Block(SharedHeap, Extent);

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: its body has been freed, or was never published.
        undisturbed(|| self.0.lock().iter_mut().for_each(|heap| unsafe { heap.free(self.1) }));
    }
}

impl Region {
    /// Gives `len` bytes of zeros that stay writable, for the body's globals, counters or tables. They are aligned to
    /// `align` and to at least 32, and lie within 2 GiB of all the cache's code, so that code can address them relative to itself.
    ///
    /// They are freed with the body, after whatever is [attached](Self::attach) to it. A pointer to them does not keep it.
    /// They are never executable, and a forked child gets a copy of its own.
    ///
    /// # Errors
    /// [`Error::Alignment`], or [`Error::NoRoomForData`] if there is no room even after reclaiming. So this is a safepoint.
    pub fn data(&mut self, len: usize, align: usize) -> Result<NonNull<u8>, Error> {
        let store = &self.core.store;
        Self::check_alignment(align)?;
        store.memory.ensure_not_forked()?;
        let capacity = store.data.as_ref().map_or(0, |memory| memory.len());
        let no_room = || Error::NoRoomForData { requested: len, capacity };
        let memory = store.data.as_ref().filter(|_| len <= capacity).ok_or_else(no_room)?;
        let (heap, size) = (&store.features.get::<Data>().0, len.max(1).next_multiple_of(GRANULE));
        let allocate =
            || heap.lock().get_or_insert_with(|| Heap::new(memory.clone())).allocate(size, align);
        let extent = undisturbed(|| match allocate()? {
            Some(extent) => Ok(extent),
            None => {
                let cycle = self.core.reclaim();
                allocate()?.ok_or_else(|| cycle.err().unwrap_or_else(no_room))
            }
        })?;
        self.last_attachments.push(Box::new(Block(heap.clone(), extent)));
        Ok(memory.at(extent.offset))
    }
}
