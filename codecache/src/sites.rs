//! What a body has said of its calls, by the addresses that they return to.

use crate::arch::PAD_LEN;
use crate::body::{BodyId, Location};
use stackwalk::roots::MapSlot;
use stackwalk::sync::plain::Mutex;
use stackwalk::{CodeAddr, ReturnAddr};
use std::any::Any;
use std::collections::BTreeMap;

/// A call whose frame can go on at the body's landing.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Site {
    /// Of its return address.
    pub(crate) offset: u32,
    pub(crate) data: u64,
}

/// Once the body is invalidated, its pads share this, and keep it.
pub(crate) struct Sites {
    pub(crate) body: BodyId,
    /// What the pads call.
    pub(crate) landing: CodeAddr,
    /// The code that finishes a frame: that landing, or the one that it leads to.
    pub(crate) finisher: CodeAddr,
    /// What the library's own landing is to do, if that is the one. The pads then pass it the store's address.
    pub(crate) plan: Option<Box<dyn Any + Send + Sync>>,
    /// In order of offset, which is the order of the pads.
    pub(crate) landable: Box<[Site]>,
    /// By the offset of the return address.
    pub(crate) stack_maps: BTreeMap<u32, Box<[MapSlot]>>,
    /// What the sites' words point into. It is locked only so that it can be shared.
    pub(crate) attachments: Mutex<Vec<Box<dyn Any + Send>>>,
}

impl Sites {
    pub(crate) fn none(body: BodyId) -> Self {
        let (landable, stack_maps, attachments) = Default::default();
        Self {
            body,
            landing: CodeAddr(0),
            finisher: CodeAddr(0),
            plan: None,
            landable,
            stack_maps,
            attachments,
        }
    }

    /// The last offset that it speaks of.
    pub(crate) fn end(&self) -> usize {
        let last_map = self.stack_maps.last_key_value().map(|(&offset, _)| offset);
        self.landable.last().map(|site| site.offset).max(last_map).unwrap_or(0) as usize
    }

    /// The site that a frame is at, unless `found`, which it returns to, is the body itself and not its pads.
    #[inline]
    pub(crate) fn of_pad(&self, found: Location, frame: ReturnAddr) -> Option<Site> {
        let pad =
            (self.body != found.body).then(|| (frame.call_site().0 - found.start.0) / PAD_LEN)?;
        self.landable.get(pad).copied()
    }

    #[inline]
    pub(crate) fn can_land(&self, offset: usize) -> bool {
        self.landable.binary_search_by_key(&offset, |site| site.offset as usize).is_ok()
    }
}
