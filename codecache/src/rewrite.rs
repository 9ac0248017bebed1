//! Writing to published code, between two calls.

use crate::code::{Address, CodeCache, Pin};
use crate::error::Error;
use crate::reclaim::Core;
use crate::sys::Fetched;
use stackwalk::CodeAddr;
use stackwalk::internal::undisturbed;
use stackwalk::sync::forks;
use std::ops::Range;
use std::sync::Arc;

/// Some bytes of a published body, open for writing. It keeps that body. Dropping it is [`finish`](Self::finish), with
/// no word of an error.
#[derive(Debug)]
#[must_use = "it ends as soon as it is dropped"]
pub struct Rewrite {
    core: Arc<Core>,
    /// Offsets in the cache's memory. They are absent once it has finished.
    bytes: Option<Range<usize>>,
    /// What they were at first, if they are lent as a copy. The cache may relink a site among them meanwhile, so only
    /// those that have changed go back to the code.
    original: Option<Box<[u8]>>,
    forks_before: u32,
    _body: Pin,
}

impl CodeCache {
    /// Opens `len` bytes of a published body for writing, to change a constant or a jump. `address` is where the first of
    /// them runs, or else where [`bytes_mut`](crate::Region::bytes_mut) had it.
    ///
    /// No page stops being executable, so other code runs on meanwhile. For a change that threads may run through,
    /// [`patches`](Self::patches) knows which stores are safe, and keeps a call's old target for as long as it is needed.
    /// An address that a rewrite stores keeps no body alive.
    ///
    /// # Errors
    /// [`Error::InvalidRange`] unless the bytes lie within one published body in the cache's own memory.
    pub fn rewrite(&self, address: impl Address, len: usize) -> Result<Rewrite, Error> {
        let (store, given) = (&self.core.store, address.into_code_addr().0);
        let start = store.memory.executable_alias(given).unwrap_or(given);
        let location = store.index.lookup_inside(CodeAddr(start));
        let Some(location) = location.filter(|it| len <= it.start.0 + it.len - start) else {
            let reason = "they do not lie within one body that this cache has published";
            return Err(Error::InvalidRange { address: CodeAddr(given), len, reason });
        };
        let (_body, offset) = (self.pin(location.body)?, start - store.memory.range().start.0);
        store.memory.commit(offset..offset + len)?;
        // SAFETY: the body is pinned, and whoever else writes the copy of these bytes has promised not to do so now.
        let original = store.memory.is_staged().then(|| unsafe {
            store.memory.stage(offset..offset + len);
            store.memory.staged(offset..offset + len).into()
        });
        Ok(Rewrite {
            core: self.core.clone(),
            bytes: Some(offset..offset + len),
            original,
            forks_before: forks(),
            _body,
        })
    }
}

impl Rewrite {
    /// Where to write the bytes, which is where [`bytes_mut`](crate::Region::bytes_mut) had them. A core may see each store at
    /// any time until [`finish`](Self::finish) returns.
    ///
    /// To write there is to promise that the body is sound to run throughout, and that no other rewrite or patch of those
    /// bytes is under way. So either no thread runs them meanwhile, or the change is one aligned store of a kind that the
    /// processor allows in running code.
    pub fn as_mut_ptr(&self) -> *mut u8 {
        let bytes = self.bytes.as_ref().expect("finishing consumes it");
        self.core.store.memory.writable(bytes.start).as_ptr()
    }

    /// Once this has returned, every core runs the new bytes.
    ///
    /// # Errors
    /// If a system call fails, or this process has been forked from the one that began the rewrite. A core may then run
    /// the old bytes or the new.
    pub fn finish(mut self) -> Result<(), Error> {
        self.make_visible()
    }

    fn make_visible(&mut self) -> Result<(), Error> {
        let Some(bytes) = self.bytes.take().filter(|it| !it.is_empty()) else { return Ok(()) };
        if self.forks_before != forks() {
            return Err(Error::Forked);
        }
        let memory = &self.core.store.memory;
        undisturbed(|| {
            if let Some(original) = &self.original {
                // SAFETY: the body is pinned, and the writing is over.
                let copy = unsafe { memory.staged(bytes.clone()) };
                let has_changed = |at: &usize| copy[at - bytes.start] != original[at - bytes.start];
                // A word at a time, so that an aligned store stays whole.
                for word in (bytes.start & !7..bytes.end).step_by(8) {
                    let part = word.max(bytes.start)..(word + 8).min(bytes.end);
                    let mut changed = part.filter(has_changed);
                    let Some(first) = changed.next() else { continue };
                    let last = changed.next_back().unwrap_or(first);
                    // SAFETY: the bytes are ours, and lie within one word of the pinned body.
                    unsafe { memory.replace(first, memory.staged(first..last + 1)) }?;
                }
            }
            memory.make_visible(std::iter::once(bytes), Fetched::OldBytes)
        })
    }
}

impl Drop for Rewrite {
    fn drop(&mut self) {
        let _ = self.make_visible();
    }
}
