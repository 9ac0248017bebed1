//! Registration of `.eh_frame` sections with the unwinder that Rust's panics use.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::body::BodyId;
use crate::observer::{Body, Observer};
use crate::symbol::Symbol;
use crate::sys;

/// The observer behind [`Config::unwindable`](crate::Config::unwindable). It is private because
/// safe code that kept a free from it would leave stale rules for the next body at that address.
#[derive(Default)]
pub(crate) struct Unwinder {
    registered: Mutex<HashMap<BodyId, Registration>>,
}

impl Observer for Unwinder {
    fn installed(&self, body: &Body<'_>) {
        if let Some(registration) = body.symbol.as_ref().and_then(Registration::new) {
            self.registered.lock().insert(body.location.body, registration);
        }
    }

    fn freeing(&self, bodies: &[Body<'_>]) {
        let mut registered = self.registered.lock();
        // Newest first: that is the end at which libgcc's list starts.
        for body in bodies.iter().rev() {
            registered.remove(&body.location.body);
        }
    }
}

/// Keeps a section alive for as long as the unwinder points into it.
struct Registration {
    symbol: Arc<Symbol>,
    /// The offset of the first frame description. libgcc reads on from there to the end of the
    /// section; LLVM's unwinder reads just that one, and refuses the entry before it.
    first: usize,
}

impl Registration {
    fn new(symbol: &Arc<Symbol>) -> Option<Self> {
        let common_entry_len = u32::from_ne_bytes(*symbol.eh_frame.first_chunk()?) as usize;
        let first = size_of::<u32>() + common_entry_len;
        let description = symbol.eh_frame.get(first..).filter(|rest| !rest.is_empty())?;
        // SAFETY: whoever published the body vouched for its symbol, which we keep until `drop`.
        unsafe { sys::__register_frame(description.as_ptr()) };
        Some(Self { symbol: Arc::clone(symbol), first })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: `new` registered this address, once.
        unsafe { sys::__deregister_frame(self.symbol.eh_frame[self.first..].as_ptr()) }
    }
}
