//! A fence on every thread of the process.

use super::Refused;
use std::sync::atomic::{Ordering::SeqCst, fence};

/// Under Wine `FlushProcessWriteBuffers` does nothing, so each thread makes its own.
pub(crate) fn can_fence_others() -> bool {
    false
}

pub(crate) fn fence_others() -> Result<(), Refused> {
    fence(SeqCst);
    Ok(())
}
