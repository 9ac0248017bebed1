//! Entries: the cells through which callers reach a function's current body.

use super::function::{Function, Untyped};
use super::pin::Pin;
use crate::cache::CodeCache;
use crate::table::no_body;
use crate::table::{BodyId, BodySlot, Ledger, Warmth};
use stackwalk::sync::Ordering::{Acquire, Relaxed, Release};
use stackwalk::{Carrier, CodeAddr};
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

const NO_BODY: u32 = u32::MAX;

/// Every field is written under the ledger's lock. All but `target` are atomic only so that they
/// can be shared, or read as a hint, and so are Relaxed and hidden from loom.
pub(crate) struct EntryState {
    /// The start of the current body unless it is cold, and otherwise `fallback`.
    target: stackwalk::sync::AtomicUsize,
    fallback: AtomicUsize,
    current: AtomicU32,
    versions: AtomicUsize,
    evictable: AtomicBool,
    /// Whether the embedder has set the fallback, if only to zero.
    chose_fallback: AtomicBool,
    /// Whether only dropping the entry retires its body, since its address has been given out.
    permanent: AtomicBool,
    /// That of the last body to have a symbol.
    name: parking_lot::Mutex<String>,
}

impl EntryState {
    /// What machine code finds in the cell.
    #[inline]
    pub(crate) fn word(&self) -> CodeAddr {
        // Pairs with the Release in `lead_to`.
        CodeAddr(self.target.load(Acquire))
    }

    #[inline]
    fn target(&self) -> CodeAddr {
        Some(self.word()).filter(|&word| word != no_body::address()).unwrap_or(CodeAddr(0))
    }

    pub(crate) fn set_name(&self, name: &str) {
        name.clone_into(&mut self.name.lock());
    }

    pub(crate) fn is_permanent(&self) -> bool {
        self.permanent.load(Relaxed)
    }

    #[inline]
    pub(crate) fn current(&self) -> Option<BodySlot> {
        Some(self.current.load(Relaxed)).filter(|&slot| slot != NO_BODY).map(BodySlot)
    }

    pub(crate) fn is_evictable(&self) -> bool {
        // Its callers could neither revive a body nor compile another.
        self.evictable.load(Relaxed) && self.fallback.load(Relaxed) != no_body::address().0
    }

    pub(crate) fn lead_to(&self, body: BodySlot, start: CodeAddr) {
        self.current.store(body.0, Relaxed);
        // Pairs with the Acquire in `target`: whoever calls the body sees it in the index.
        self.target.store(start.0, Release);
    }

    /// `cold` is the body that stays current all the same.
    pub(crate) fn lead_to_fallback(&self, cold: Option<BodySlot>) {
        self.current.store(cold.map_or(NO_BODY, |body| body.0), Relaxed);
        // A carrier is sure to see this once it has seen the next cycle's announcement. Pairs with
        // the Acquire in `target`, for a fallback that is itself new code.
        self.target.store(self.fallback.load(Relaxed), Release);
    }

    pub(crate) fn count_version(&self, change: isize) {
        self.versions.store(self.versions.load(Relaxed).wrapping_add_signed(change), Relaxed);
    }
}

impl fmt::Display for EntryState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &**self.name.lock() {
            "" => write!(f, "the entry whose cell is at {:p}", &self.target),
            name => write!(f, "`{name}`, whose cell is at {:p}", &self.target),
        }
    }
}

/// The way to a function's current body. `F` is the function's type.
///
/// Clones are the same entry, and dropping the last retires that body.
///
/// The type is checked at each call:
///
/// ```compile_fail
/// # let cache = codecache::CodeCache::new(Default::default()).unwrap();
/// let square = cache.entry::<extern "C" fn(i64) -> i64>();
/// cache.attach(|carrier| square.call(carrier, (1.5,)));
/// ```
pub struct Entry<F = Untyped> {
    pub(crate) owner: Arc<EntryOwner>,
    signature: PhantomData<fn(F) -> F>,
}

/// What the clones of an entry share. Bodies and cells share only the state.
pub(crate) struct EntryOwner {
    pub(crate) cache: CodeCache,
    pub(crate) state: Arc<EntryState>,
}

impl CodeCache {
    /// A new entry, with no body yet.
    pub fn entry<F>(&self) -> Entry<F> {
        let state = EntryState {
            target: stackwalk::sync::AtomicUsize::new(0),
            fallback: AtomicUsize::new(0),
            current: AtomicU32::new(NO_BODY),
            versions: AtomicUsize::new(0),
            evictable: AtomicBool::new(false),
            chose_fallback: AtomicBool::new(false),
            permanent: AtomicBool::new(false),
            name: Default::default(),
        };
        let owner = EntryOwner { cache: self.clone(), state: Arc::new(state) };
        Entry { owner: Arc::new(owner), signature: PhantomData }
    }
}

impl<F: Function> Entry<F> {
    /// Calls the current body, or else the fallback. Gives `None` if there is neither. It makes no
    /// atomic read-modify-write, except to revive a cold body.
    ///
    /// # Panics
    /// Unless the caller is [running in](Carrier::is_running_in) this cache's registry.
    #[inline]
    #[must_use = "`None` means that nothing was called"]
    pub fn call(&self, carrier: Carrier, args: F::Args) -> Option<F::Output> {
        // SAFETY: whoever published the body or set the fallback vouched for its type. This carrier
        // reaches no safepoint before the call, so no cycle can free it in between (rule 2).
        self.target(carrier).map(|target| unsafe { F::call(target, args) })
    }
}

impl<F> Entry<F> {
    /// Where a call goes, once it is known that the caller may make one.
    #[inline(always)]
    pub(crate) fn target(&self, carrier: Carrier) -> Option<CodeAddr> {
        assert!(
            carrier.is_running_in(self.owner.cache.registry()),
            "JIT code can be called only by an unblocked carrier of its cache, on a registered stack"
        );
        self.owner.cache.shared.memory.ensure_not_forked().ok()?;
        let target = self.owner.state.target();
        // Zero is the fallback of a moment ago, if the first is being set just now.
        if target.0 == 0 || target.0 == self.owner.state.fallback.load(Relaxed) {
            return self.revive().or((target.0 != 0).then_some(target));
        }
        Some(target)
    }

    /// Keeps the cell from ever holding zero, unless the embedder has asked for that.
    pub(crate) fn expect_machine_calls(&self, ledger: &mut Ledger) {
        let state = &self.owner.state;
        if !state.chose_fallback.load(Relaxed) && state.fallback.load(Relaxed) == 0 {
            no_body::expect_calls_of(state);
            self.change_fallback(ledger, no_body::address());
        }
    }

    fn change_fallback(&self, ledger: &mut Ledger, fallback: CodeAddr) {
        let state = &self.owner.state;
        state.fallback.store(fallback.0, Relaxed);
        match state.current() {
            Some(slot) if ledger[slot].rank.is_some() != state.is_evictable() => {
                self.warm(ledger, slot);
            }
            Some(slot) if !is_cold(ledger, slot) => {}
            current => state.lead_to_fallback(current),
        }
    }

    /// Makes [`CodeCache::retire`] pass over this entry's bodies.
    #[cfg(feature = "cranelift")]
    pub(crate) fn permanent(self) -> Self {
        self.owner.state.permanent.store(true, Relaxed);
        self
    }

    /// The word that machine code loads and calls.
    pub fn cell(&self) -> EntryCell {
        EntryCell(self.owner.state.clone())
    }

    /// The same entry, to keep among others of different types. Whatever is published under it must
    /// still be an `F`.
    pub fn untyped(&self) -> Entry {
        Entry { owner: self.owner.clone(), signature: PhantomData }
    }

    /// The current body.
    pub fn body(&self) -> Option<BodyId> {
        let ledger = self.owner.cache.shared.ledger.lock();
        self.owner.state.current().map(|slot| ledger[slot].id)
    }

    /// Whether there is a current body. It takes no lock.
    #[inline]
    pub fn has_body(&self) -> bool {
        self.owner.state.current().is_some()
    }

    /// How many bodies published here the cache still holds, current or retired.
    pub fn versions(&self) -> usize {
        self.owner.state.versions.load(Relaxed)
    }

    /// Unlinks the current body, if any, so that no new call reaches it.
    pub fn retire(&self) -> Option<BodyId> {
        self.owner.cache.shared.retiring(|ledger| {
            let slot = self.owner.state.current()?;
            ledger.retire(slot);
            Some(ledger[slot].id)
        })
    }

    /// Keeps the current body alive, so that its address can be stored.
    #[must_use = "dropping a pin lets go of the body"]
    pub fn pin(&self) -> Option<Pin> {
        let mut ledger = self.owner.cache.shared.ledger.lock();
        Some(Pin::new(&self.owner.cache, &mut ledger[self.owner.state.current()?]))
    }

    /// Sets where the cell leads while there is no body, or the body is cold: an interpreter's
    /// entry point, say.
    ///
    /// Until then it holds zero. But once a body [calls through](crate::Region::calls_through) it, it
    /// leads to a function that names the entry and aborts. Code that tests the cell for zero sets a
    /// fallback of zero.
    ///
    /// # Safety
    /// `fallback` is sound to call as a body of this entry would be, for as long as the cell lives. Or
    /// it is zero, and no machine code calls what it finds in the cell without testing for that.
    pub unsafe fn set_fallback(&self, fallback: CodeAddr) {
        let mut ledger = self.owner.cache.shared.ledger.lock();
        self.owner.state.chose_fallback.store(true, Relaxed);
        self.change_fallback(&mut ledger, fallback);
    }

    /// Lets a full cache retire this entry's bodies, coldest first.
    ///
    /// To learn which are cold, the cache now and then points the cell of an evictable entry at its
    /// fallback while keeping the body. So machine code that calls through the cell needs a
    /// [fallback](Self::set_fallback), which should try [`revive`](Self::revive) first.
    /// [`call`](Self::call) does that itself. An entry that a body calls through is not evicted until
    /// it has one.
    pub fn set_evictable(&self, evictable: bool) {
        let mut ledger = self.owner.cache.shared.ledger.lock();
        self.owner.state.evictable.store(evictable, Relaxed);
        if let Some(slot) = self.owner.state.current() {
            self.warm(&mut ledger, slot);
        }
    }

    /// Points the cell at the current body again, if there is one, and gives its address. Like one
    /// loaded from the cell, it is subject to rule 3 of [the contract](crate#the-contract).
    #[inline]
    pub fn revive(&self) -> Option<CodeAddr> {
        self.has_body().then(|| self.revive_current()).flatten()
    }

    #[cold]
    fn revive_current(&self) -> Option<CodeAddr> {
        let mut ledger = self.owner.cache.shared.ledger.lock();
        // Or the compiler could keep only the offset past the lock, where an interrupt would miss it.
        Some(std::hint::black_box(self.warm(&mut ledger, self.owner.state.current()?)))
    }

    fn warm(&self, ledger: &mut Ledger, slot: BodySlot) -> CodeAddr {
        let start = self.owner.cache.shared.memory.address(ledger[slot].extent.offset);
        ledger.rank(slot, self.owner.state.is_evictable().then_some(Warmth::Warm));
        self.owner.state.lead_to(slot, start);
        start
    }
}

fn is_cold(ledger: &Ledger, slot: BodySlot) -> bool {
    ledger[slot].rank.is_some_and(|rank| rank.warmth == Warmth::Cold)
}

impl Drop for EntryOwner {
    fn drop(&mut self) {
        let shared = &self.cache.shared;
        // In a forked child the lock may belong to a thread that did not come along.
        if self.state.current().is_some() && shared.memory.ensure_not_forked().is_ok() {
            shared.retiring(|ledger| ledger.close_entry(&self.state, &shared.memory));
        }
    }
}

impl<F> Clone for Entry<F> {
    fn clone(&self) -> Self {
        Self { owner: self.owner.clone(), signature: PhantomData }
    }
}

impl<F> fmt::Debug for Entry<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = &self.owner.state;
        (f.debug_struct("Entry").field("cell", &&raw const state.target))
            .field("target", &state.target())
            .finish_non_exhaustive()
    }
}

/// The word of an [`Entry`] that machine code loads and calls.
///
/// It keeps that word in place, but neither the cache nor any body. A body that calls through it
/// says so with [`Region::calls_through`](crate::Region::calls_through).
#[derive(Clone)]
pub struct EntryCell(Arc<EntryState>);

impl EntryCell {
    /// Where the word is. Machine code reads it with one aligned load. On aarch64 that must be `ldar`
    /// if the code relies on the order in which entries change, as in a [`Batch`](crate::Batch).
    #[inline]
    pub fn address(&self) -> *const usize {
        std::ptr::from_ref(&self.0.target).cast()
    }

    /// Where the word leads now: a body, the fallback, or else zero. While the entry lives, that is
    /// good as far as rule 3 of [the contract](crate#the-contract) says; [`Entry::hold`] keeps it for
    /// longer. Afterwards the word may lead to code that has been freed.
    #[inline]
    pub fn load(&self) -> CodeAddr {
        self.0.target()
    }
}

impl fmt::Debug for EntryCell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EntryCell").field(&self.load()).finish()
    }
}
