//! The handle of a whole cache. `crate::cache` and the features give it its methods.

use crate::reclaim::Core;
use std::fmt;
use std::sync::Arc;

/// A bounded store of machine code that frees each body once nothing can run it.
///
/// Clones share one cache. Its memory is unmapped when the last clone, [`Entry`](crate::Entry),
/// [`Pin`](crate::Pin) and [`Region`](crate::Region) have gone.
#[derive(Clone)]
pub struct CodeCache {
    pub(crate) core: Arc<Core>,
}

impl fmt::Debug for CodeCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.core.fmt(f)
    }
}
