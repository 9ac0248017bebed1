//! Pins: holds on a body for whoever keeps its address outside a stack.

use crate::body::BodyId;
use crate::error::Error;
use crate::reclaim::Core;
use crate::table::Ledger;
use stackwalk::CodeAddr;
use std::sync::Arc;

/// Keeps one body from being freed, retired or not. A cycle that it overlaps frees that body neither
/// (rule 5), so it is safe to drop a pin from inside the call made under it.
#[derive(Debug)]
pub struct Pin {
    core: Arc<Core>,
    body: BodyId,
    /// Not the address, which a conservative walk would go on finding after the pin has gone.
    offset: usize,
}

impl Pin {
    pub(crate) fn new(core: &Arc<Core>, ledger: &mut Ledger, body: BodyId) -> Result<Self, Error> {
        Ok(Self { offset: ledger.pin(body)?, core: core.clone(), body })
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
