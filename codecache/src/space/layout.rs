//! The parts of a cache's memory.

use crate::config::Config;
use crate::extent::{Extent, GRANULE};
use crate::sys;
use stackwalk::Walker;
use stackwalk::sync::scaled;

/// Only address space, until a body is invalidated.
const LEAST_FOR_PADS: usize = scaled(64 << 20, 0);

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
        let ample = (2 * code.size).clamp(LEAST_FOR_PADS, Config::MAX_CAPACITY);
        // Under a limit, addresses are not free.
        let affordable = sys::mapping_limit()
            .map_or(ample, |limit| (limit / 64).max(code.size / 8).max(256 << 10));
        let for_pads = ample.min(affordable).next_multiple_of(GRANULE);
        let size = if config.walker == Walker::Precise { for_pads } else { 0 };
        Self { code, pads: Extent { offset: code.range().end, size } }
    }

    pub(crate) fn len(self) -> usize {
        self.pads.range().end
    }
}
