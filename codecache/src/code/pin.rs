//! Pins: holds on a body for whoever keeps its address outside a stack.

use crate::body::BodyId;
use crate::error::Error;
use crate::reclaim::Core;
use crate::table::Ledger;
use stackwalk::CodeAddr;
use std::sync::Arc;

/// Keeps one body from being freed, retired or not. A cycle that it overlaps frees that body neither
/// (rule 5), so it is safe to drop a pin from inside the call made under it.
///
/// It belongs to no thread or stack, so it is how a future keeps a body across an `await`.
/// [`Entry::hold_pinned`](crate::Entry::hold_pinned) calls that body safely.
#[derive(Debug)]
pub struct Pin {
    core: Arc<Core>,
    body: BodyId,
    /// Not the address, which a conservative walk would go on finding after the pin has gone.
    offset: usize,
    /// The address of its entry's state, which the body keeps from being reused.
    pub(super) entry: usize,
}

impl Pin {
    pub(crate) fn new(core: &Arc<Core>, ledger: &mut Ledger, body: BodyId) -> Result<Self, Error> {
        let (offset, entry) = ledger.pin(body)?;
        Ok(Self { core: core.clone(), body, offset, entry })
    }

    /// The body.
    pub fn body(&self) -> BodyId {
        self.body
    }

    /// Its first byte.
    pub fn address(&self) -> CodeAddr {
        self.core.store.memory.address(self.offset)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if self.core.store.memory.ensure_not_forked().is_ok() {
            self.core.store.ledger.lock().unpin(self.body.slot);
        }
    }
}
