//! Stack maps: declaring them, and finding that of a frame.

use crate::code::{CodeCache, Region};
use crate::error::Error;
use crate::reclaim::Core;
use stackwalk::roots::{MapSlot, StackMaps};
use stackwalk::{CodeAddr, ReturnAddr, Walker};
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::sync::Arc;

impl Region {
    /// Says where a frame keeps its heap references during the call that returns to `return_offset` bytes past the
    /// start. A call with no map has none. By publishing you promise that each slot lies in the frame, and that no reference
    /// stays in a register across the call.
    ///
    /// The map also serves a frame that has been [invalidated](crate::CodeCache::invalidate) in that call.
    /// It does so until the handler returns. With a landing in machine code, it does so until the frame has landed, and
    /// afterwards for as long as an anchor shows the landing's return address.
    ///
    /// # Errors
    /// [`Error::NotPrecise`] without [`Walker::Precise`], or [`Error::Declaration`] for a map that cannot be right.
    pub fn stack_map(
        &mut self,
        return_offset: usize,
        slots: impl IntoIterator<Item = MapSlot>,
    ) -> Result<(), Error> {
        require_precise(&self.core)?;
        let offset = return_offset;
        let refuse = |reason| Err(Error::Declaration { what: "a stack map", offset, reason });
        let slots = Box::from_iter(slots);
        let is_aligned = |slot: &MapSlot| match *slot {
            MapSlot::Half(at) => at % 4 == 0,
            MapSlot::Word(at) => at % 8 == 0,
            _ => true,
        };
        let is_in_frame_record =
            |slot: &MapSlot| matches!(slot, MapSlot::Half(0..16) | MapSlot::Word(0..16));
        if offset == 0 || offset > self.len {
            return refuse("no call in the region returns there");
        } else if !slots.iter().all(is_aligned) {
            return refuse("a slot is not at a multiple of its size from the frame pointer");
        } else if slots.iter().any(is_in_frame_record) {
            return refuse("a slot is the saved frame pointer or the return address");
        }
        match self.sites_mut().stack_maps.entry(offset as u32) {
            Entry::Vacant(vacant) => _ = vacant.insert(slots),
            Entry::Occupied(_) => return refuse("it has been declared twice"),
        }
        Ok(())
    }
}

fn require_precise(core: &Core) -> Result<(), Error> {
    (core.store.config.walker == Walker::Precise)
        .then_some(())
        .ok_or(Error::NotPrecise("a stack map"))
}

/// For a [garbage collector](crate::roots).
impl CodeCache {
    /// The [stack maps](Region::stack_map) of all its bodies, now and later, for [`ScanOptions::precise`](super::ScanOptions::precise).
    ///
    /// # Errors
    /// [`Error::NotPrecise`].
    pub fn stack_maps(&self) -> Result<Arc<dyn StackMaps>, Error> {
        require_precise(&self.core).map(|()| Arc::new(Maps(self.core.clone())) as _)
    }
}

struct Maps(Arc<Core>);

// SAFETY: publishing to a precise cache has promised both.
unsafe impl StackMaps for Maps {
    fn code(&self) -> Range<CodeAddr> {
        self.0.store.memory.range()
    }

    unsafe fn slots(&self, frame: ReturnAddr) -> &[MapSlot] {
        let index = &self.0.store.index;
        let find = || {
            let found = index.lookup(frame.call_site())?;
            // SAFETY: the frame keeps its body.
            let sites = unsafe { index.sites(found.body.slot) }?;
            let in_body = (frame.0 - found.start.0) as u32;
            sites.stack_maps.get(&sites.of_pad(found, frame).map_or(in_body, |site| site.offset))
        };
        find().map_or(&[], |slots| slots)
    }
}
