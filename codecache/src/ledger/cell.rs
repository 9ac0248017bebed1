//! The state of an entry, which only the ledger changes.

use super::no_body;
use crate::body::BodySlot;
use stackwalk::CodeAddr;
use stackwalk::sync::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

/// All fields but `word` and `handles` are atomic only so that they can be shared, or read as a hint, and so are
/// Relaxed and hidden from loom.
#[derive(Default)]
pub(crate) struct EntryState {
    /// The cell: the start of the current body unless it is cold, and otherwise `fallback`.
    word: stackwalk::sync::AtomicUsize,
    fallback: AtomicUsize,
    /// One more than the slot of the current body, or zero.
    current: AtomicU32,
    /// Likewise for the last body to be published that has been neither invalidated nor freed.
    newest: AtomicU32,
    versions: AtomicU32,
    /// How many `Entry`s it has.
    handles: AtomicU32,
    pub(crate) traces: stackwalk::internal::Traces,
    pub(super) evictable: AtomicBool,
    /// Whether it has been given a fallback, if only zero.
    pub(super) has_fallback: AtomicBool,
    /// Whether code may read the cell without a call of ours.
    pub(super) is_exposed: AtomicBool,
    /// Whether only dropping the entry retires its body, since its address has been given out.
    pub(super) permanent: bool,
    /// That of the last body to have a symbol. It is locked only under the ledger's lock.
    #[expect(clippy::box_collection, reason = "most entries have no name")]
    name: stackwalk::sync::plain::Mutex<Option<Box<String>>>,
}

const _: () = assert!(
    stackwalk::sync::IS_MODEL || size_of::<EntryState>() <= 56,
    "each entry pays for every byte"
);

impl EntryState {
    pub(crate) fn new(permanent: bool) -> Self {
        Self { permanent, handles: 1.into(), ..Self::default() }
    }

    pub(crate) fn add_handle(&self) {
        // As with an `Arc`, only handles that are leaked could come to so many.
        if self.handles.fetch_add(1, Relaxed) > u32::MAX / 2 {
            std::process::abort();
        }
    }

    /// Says whether that was the last.
    pub(crate) fn drop_handle(&self) -> bool {
        // Each pairs with the others: whoever drops the last sees all that was done through the rest.
        self.handles.fetch_sub(1, AcqRel) == 1
    }

    #[inline]
    pub(crate) fn address(&self) -> *const usize {
        std::ptr::from_ref(&self.word).cast()
    }

    pub(crate) fn fallback_address(&self) -> *const usize {
        self.fallback.as_ptr()
    }

    /// Stands for it in tables.
    pub(crate) fn key(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// What machine code finds in the cell.
    #[inline]
    pub(crate) fn word(&self) -> CodeAddr {
        // Pairs with the Releases in `lead_to` and `lead_to_fallback`.
        CodeAddr(self.word.load(Acquire))
    }

    /// A body, the embedder's fallback, or zero.
    #[inline]
    pub(crate) fn target(&self) -> CodeAddr {
        Some(self.word()).filter(|&word| word != no_body::address()).unwrap_or(CodeAddr(0))
    }

    #[inline]
    pub(crate) fn fallback(&self) -> CodeAddr {
        CodeAddr(self.fallback.load(Relaxed))
    }

    #[inline]
    pub(crate) fn current(&self) -> Option<BodySlot> {
        self.current.load(Relaxed).checked_sub(1).map(BodySlot)
    }

    pub(super) fn newest(&self) -> Option<BodySlot> {
        self.newest.load(Relaxed).checked_sub(1).map(BodySlot)
    }

    pub(super) fn set_newest(&self, slot: Option<BodySlot>) {
        self.newest.store(slot.map_or(0, |slot| slot.0 + 1), Relaxed);
    }

    #[inline]
    pub(crate) fn is_exposed(&self) -> bool {
        // Pairs with the Release in `Ledger::expose_cell`.
        self.is_exposed.load(Acquire)
    }

    pub(crate) fn versions(&self) -> usize {
        self.versions.load(Relaxed) as usize
    }

    pub(crate) fn set_name(&self, name: &str) {
        name.clone_into(self.name.lock().get_or_insert_default());
    }

    pub(crate) fn is_evictable(&self) -> bool {
        // Otherwise its callers could neither revive a body nor compile another.
        self.evictable.load(Relaxed) && self.fallback() != no_body::address()
    }

    pub(super) fn set_fallback(&self, fallback: CodeAddr) {
        self.has_fallback.store(true, Relaxed);
        self.fallback.store(fallback.0, Relaxed);
    }

    pub(super) fn lead_to(&self, body: BodySlot, start: CodeAddr) {
        self.current.store(body.0 + 1, Relaxed);
        self.traces.forget();
        // Pairs with the Acquire in `word`: whoever calls the body sees it in the index.
        self.word.store(start.0, Release);
    }

    /// `cold` is the body that stays current all the same.
    pub(super) fn lead_to_fallback(&self, cold: Option<BodySlot>) {
        self.current.store(cold.map_or(0, |body| body.0 + 1), Relaxed);
        // A carrier is sure to see this once it has seen the next cycle's announcement. Pairs with
        // the Acquire in `word`, for a fallback that is itself new code.
        self.word.store(self.fallback().0, Release);
    }

    /// Gives the new count.
    pub(super) fn count_version(&self, change: i32) -> u32 {
        let versions = self.versions.load(Relaxed).wrapping_add_signed(change);
        self.versions.store(versions, Relaxed);
        versions
    }
}

impl fmt::Display for EntryState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name.lock().as_deref().map_or("", String::as_str) {
            "" => write!(f, "the entry whose cell is at {:p}", self.address()),
            name => write!(f, "`{name}`, whose cell is at {:p}", self.address()),
        }
    }
}

#[cfg(all(test, not(loom), target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn leaked_handles_abort_before_their_count_wraps() {
        let entry = EntryState::new(false);
        entry.handles.store(u32::MAX / 2, Relaxed);
        entry.add_handle();
        testkit::aborts("", || entry.add_handle());
    }
}
