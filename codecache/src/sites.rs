//! What a body has said of its calls, by the addresses that they return to.

use crate::body::BodyId;
use stackwalk::CodeAddr;
use stackwalk::roots::MapSlot;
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
    pub(crate) landing: CodeAddr,
    /// In order of offset, which is the order of the pads.
    pub(crate) landable: Box<[Site]>,
    /// By the offset of the return address.
    pub(crate) stack_maps: BTreeMap<u32, Box<[MapSlot]>>,
}

impl Sites {
    pub(crate) fn none(body: BodyId) -> Self {
        Self { body, landing: CodeAddr(0), landable: Box::default(), stack_maps: BTreeMap::new() }
    }

    /// The last offset that it speaks of.
    pub(crate) fn end(&self) -> usize {
        let last_map = self.stack_maps.last_key_value().map(|(&offset, _)| offset);
        self.landable.last().map(|site| site.offset).max(last_map).unwrap_or(0) as usize
    }

    #[inline]
    pub(crate) fn can_land(&self, offset: usize) -> bool {
        self.landable.binary_search_by_key(&offset, |site| site.offset as usize).is_ok()
    }
}
