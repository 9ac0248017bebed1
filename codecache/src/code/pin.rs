//! Pins: holds on a body for whoever keeps its address outside a stack.

use crate::cache::CodeCache;
use crate::error::Error;
use crate::table::{BodyId, BodyRecord};
use stackwalk::CodeAddr;

/// Keeps one body from being freed, retired or not. A cycle that it overlaps frees that body neither
/// (rule 5), so it is safe to drop a pin from inside the call made under it.
#[derive(Debug)]
pub struct Pin {
    cache: CodeCache,
    body: BodyId,
    /// Not the address, which a conservative walk would go on finding after the pin has gone.
    offset: usize,
}

impl CodeCache {
    /// Pins a published body, unless a cycle has condemned it first.
    pub fn pin(&self, body: BodyId) -> Result<Pin, Error> {
        let mut ledger = self.shared.ledger.lock();
        let record = ledger.find(body)?;
        // Its life would not tell: a dropped region counts as retired while a caller names it.
        match record.entry {
            None => Err(Error::Unpublished(body)),
            Some(_) => Ok(Pin::new(self, record)),
        }
    }
}

impl Pin {
    pub(crate) fn new(cache: &CodeCache, body: &mut BodyRecord) -> Self {
        body.pins += 1;
        Self { cache: cache.clone(), body: body.id, offset: body.extent.offset }
    }

    /// The body.
    pub fn body(&self) -> BodyId {
        self.body
    }

    /// Its first byte.
    pub fn address(&self) -> CodeAddr {
        self.cache.shared.memory.address(self.offset)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if self.cache.shared.memory.ensure_not_forked().is_ok() {
            let mut ledger = self.cache.shared.ledger.lock();
            ledger[self.body.slot].pins -= 1;
            stackwalk::plant!(ForgetReleasedPin => return ledger.suspect(self.body.slot));
            // A stack that this cycle has walked already may have entered the body under the pin.
            ledger.mark_used(self.body.slot);
        }
    }
}
