//! Registration of `.eh_frame` sections with the unwinder that Rust's panics use.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::{Body, CodeAddr, Observer, Symbol};

unsafe extern "C" {
    fn __register_frame(first: *const u8);
    fn __deregister_frame(first: *const u8);
}

/// Lets unwinding pass through compiled frames: a panic reaches the `catch_unwind` beyond them,
/// and dropping a parked coroutine runs the destructors on both sides of them. Without it either
/// aborts the process.
///
/// The host functions on both sides must be `extern "C-unwind"`. Before version 13, libgcc keeps
/// what is registered in a list, so freeing a body and the first panic after an install take time
/// in proportion to the number of bodies.
#[derive(Debug, Default)]
pub struct Unwinder {
    /// By start address: caches may share an observer, and each numbers its bodies from 1.
    registered: Mutex<HashMap<CodeAddr, Registration>>,
}

impl Unwinder {
    /// An observer for [`Config::observers`](crate::Config::observers).
    pub fn new() -> Self {
        Self::default()
    }
}

impl Observer for Unwinder {
    fn installed(&self, body: &Body<'_>) {
        if let Some(registration) = body.symbol.as_ref().and_then(Registration::new) {
            self.registered.lock().insert(body.location.start, registration);
        }
    }

    fn freeing(&self, bodies: &[Body<'_>]) {
        let mut registered = self.registered.lock();
        // Newest first: that is the end at which libgcc's list starts.
        for body in bodies.iter().rev() {
            registered.remove(&body.location.start);
        }
    }
}

/// Keeps a section alive for as long as the unwinder points into it.
#[derive(Debug)]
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
        unsafe { __register_frame(description.as_ptr()) };
        Some(Self { symbol: Arc::clone(symbol), first })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: `new` registered this address, once.
        unsafe { __deregister_frame(self.symbol.eh_frame[self.first..].as_ptr()) }
    }
}
