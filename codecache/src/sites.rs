//! What a body has said of its calls, by the addresses that they return to.

use crate::body::BodyId;
use stackwalk::CodeAddr;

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
}

impl Sites {
    /// The last offset that it speaks of.
    pub(crate) fn end(&self) -> usize {
        self.landable.last().map_or(0, |site| site.offset as usize)
    }

    #[inline]
    pub(crate) fn can_land(&self, offset: usize) -> bool {
        self.landable.binary_search_by_key(&offset, |site| site.offset as usize).is_ok()
    }
}
