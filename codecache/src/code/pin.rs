//! Pins: holds on a body for whoever keeps its address outside a stack.

use crate::body::BodyId;
use crate::error::Error;
use crate::ledger::Ledger;
use crate::reclaim::Core;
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
    /// The key of its entry, which the body keeps from being reused, or zero.
    pub(super) entry: usize,
}

impl Pin {
    pub(crate) fn new(core: &Arc<Core>, ledger: &mut Ledger, body: BodyId) -> Result<Self, Error> {
        let record = ledger.pin(body)?;
        let (offset, entry) =
            (record.extent().offset, record.entry.as_ref().map_or(0, |it| it.key()));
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
        self.core.store.ledger.lock().unpin(self.body.slot);
    }
}
