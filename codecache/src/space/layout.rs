//! The parts of a cache's memory.

use super::allocator::{Extent, GRANULE};
use crate::config::Config;
use stackwalk::Walker;
use stackwalk::sync::scaled;

const LEAST_FOR_PADS: usize = scaled(256 << 10, 0);

#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(crate) code: Extent,
    /// Apart, so that a full cache can invalidate, and so that no pad lies where a body has been.
    pub(crate) pads: Extent,
}

impl Layout {
    pub(crate) fn of(config: &Config) -> Self {
        // The address of the memory itself lies about in many a frame, and would keep a body at offset zero
        // alive through every conservative walk.
        let code = Extent { offset: GRANULE, size: config.capacity - config.capacity % GRANULE };
        let for_pads =
            scaled(code.size / 8, code.size).next_multiple_of(GRANULE).max(LEAST_FOR_PADS);
        let size = if config.walker == Walker::Precise { for_pads } else { 0 };
        Self { code, pads: Extent { offset: code.range().end, size } }
    }

    pub(crate) fn len(self) -> usize {
        self.pads.range().end
    }
}
