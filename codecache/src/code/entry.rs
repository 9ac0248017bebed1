//! Entries: the cells through which callers reach a function's current body.

use super::function::{Function, Untyped};
use super::pin::Pin;
use crate::body::BodyId;
use crate::ledger::{EntryState, Ledger, no_body};
use crate::reclaim::Core;
use crate::store::Store;
use stackwalk::internal::{Misuse, Running, note_loaded};
use stackwalk::sync::MutexGuard;
use stackwalk::{Carrier, CodeAddr, Walker};
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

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
    owner: EntryOwner,
    signature: PhantomData<fn(F) -> F>,
}

/// Counts as a handle of the state, which bodies and cells share without doing so.
struct EntryOwner {
    core: Arc<Core>,
    state: Arc<EntryState>,
}

impl<F: Function> Entry<F> {
    /// Calls the current body, or else the fallback. Gives `None` if there is neither. It makes no
    /// atomic read-modify-write, except to revive a cold body. If an argument is a reference, use
    /// [`call!`](crate::call).
    ///
    /// # Panics
    /// Unless the caller is [running in](Carrier::is_running_in) this cache's registry.
    #[inline(always)]
    #[must_use = "`None` means that nothing was called"]
    pub fn call(&self, carrier: Carrier, args: F::Args) -> Option<F::Output> {
        if self.store().config.walker == Walker::Bracketed {
            return self.call_in_a_hold(carrier, args);
        }
        // SAFETY: whoever published the body or set the fallback vouched for its type. This carrier
        // reaches no safepoint before the call, so no cycle can free it in between (rule 2).
        self.calling(carrier, || self.load().map(|target| unsafe { F::call(target, args) }))
    }

    #[inline(never)]
    fn call_in_a_hold(&self, carrier: Carrier, args: F::Args) -> Option<F::Output> {
        self.hold(carrier, |held| held.call(args))
    }
}

impl<F> Entry<F> {
    /// The body of a `permanent` entry is retired only by dropping the entry.
    pub(crate) fn new(core: &Arc<Core>, permanent: bool) -> Self {
        let owner = EntryOwner { core: core.clone(), state: Arc::new(EntryState::new(permanent)) };
        Self { owner, signature: PhantomData }
    }

    pub(crate) fn core(&self) -> &Core {
        &self.owner.core
    }

    pub(crate) fn state(&self) -> &EntryState {
        &self.owner.state
    }

    #[inline]
    pub(crate) fn store(&self) -> &Store {
        &self.owner.core.store
    }

    /// # Panics
    /// Unless the entry is of that cache.
    pub(crate) fn state_in(&self, core: &Arc<Core>) -> &Arc<EntryState> {
        assert!(Arc::ptr_eq(core, &self.owner.core), "the entry is of another cache");
        &self.owner.state
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.store().ledger.lock()
    }

    /// Runs `call`, which loads an address and calls it, unless this process has none of the code. It then erases the
    /// addresses that the call has left on the stack, so that an idle task keeps no body by them.
    ///
    /// # Panics
    /// Unless the caller may run the code.
    #[inline(always)]
    pub(super) fn calling<R>(
        &self,
        _carrier: Carrier,
        call: impl FnOnce() -> Option<R>,
    ) -> Option<R> {
        let store = self.store();
        let Ok(running) = Running::in_registry(&store.registry) else {
            panic!(
                "JIT code can be called only by an unblocked carrier of its cache, on a registered stack: `attach` first, and again inside `blocking` or an `attach` to another cache"
            )
        };
        store.has_code.load(Relaxed).then_some(())?;
        self.state().traces.erased_after(running, &store.erasable, call)
    }

    /// Whether `pin` is of a body that was published here.
    pub(super) fn is_entry_of(&self, pin: &Pin) -> bool {
        pin.entry == self.state().key()
    }

    /// For the C API: the caller as a carrier that may run the code, and where a call goes.
    #[doc(hidden)]
    #[inline(always)]
    pub fn checked_target(&self) -> Result<(Running<'_>, Option<CodeAddr>), Misuse> {
        let running = Running::in_registry(&self.store().registry)?;
        Ok((running, self.store().has_code.load(Relaxed).then(|| self.load()).flatten()))
    }

    /// Where a call goes.
    #[inline(always)]
    pub(super) fn load(&self) -> Option<CodeAddr> {
        let (word, fallback) = (self.state().word(), self.state().fallback());
        // Zero or `no_body` may be the fallback of a moment ago, if another is being set just now.
        if word != fallback && word.0 != 0 && word != no_body::address() {
            return Some(word);
        }
        self.load_fallback_or_revive(word)
    }

    #[cold]
    #[inline(never)]
    fn load_fallback_or_revive(&self, word: CodeAddr) -> Option<CodeAddr> {
        self.revive_if_cold().or((word.0 != 0 && word != no_body::address()).then_some(word))
    }

    #[cfg(feature = "cranelift")]
    pub(crate) fn expect_machine_calls(&self) {
        self.store().change(|ledger| ledger.expect_machine_calls(&self.owner.state));
    }

    /// Comes before its bodies can be reached without a call of ours, which says which one it enters (rule 27).
    pub(crate) fn expose(&self) {
        if !self.state().is_exposed() {
            self.ledger().expose_cell(self.state());
        }
    }

    /// The word that machine code loads and calls.
    pub fn cell(&self) -> EntryCell {
        self.expose();
        EntryCell(self.owner.state.clone())
    }

    /// The same entry, to keep among others of different types. Whatever is published under it must
    /// still be an `F`.
    pub fn untyped(&self) -> Entry {
        Entry { owner: self.owner.clone(), signature: PhantomData }
    }

    /// The current body.
    pub fn body(&self) -> Option<BodyId> {
        self.ledger().current(&self.owner.state)
    }

    /// Whether there is a current body. It takes no lock.
    #[inline]
    pub fn has_body(&self) -> bool {
        self.owner.state.current().is_some()
    }

    /// How many bodies published here the cache still holds, current or retired.
    pub fn versions(&self) -> usize {
        self.owner.state.versions()
    }

    /// Unlinks the current body, if any, so that no new call reaches it.
    pub fn retire(&self) -> Option<BodyId> {
        self.owner
            .core
            .retiring(|ledger| ledger.current(&self.owner.state).filter(|&id| ledger.retire(id)))
    }

    /// Keeps the current body alive, so that its address can be stored.
    #[must_use = "dropping a pin lets go of the body"]
    pub fn pin(&self) -> Option<Pin> {
        let mut ledger = self.ledger();
        let body = ledger.current(&self.owner.state)?;
        Pin::new(&self.owner.core, &mut ledger, body).ok()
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
        self.store().change(|ledger| ledger.set_fallback(&self.owner.state, fallback));
    }

    /// Points the cell at the current body again, if there is one, and gives its address. Like one
    /// loaded from the cell, it is subject to item 3 of [the contract](crate::choosing#the-contract).
    #[inline]
    pub fn revive(&self) -> Option<CodeAddr> {
        self.expose();
        self.revive_if_cold().map(note_loaded)
    }

    #[inline]
    fn revive_if_cold(&self) -> Option<CodeAddr> {
        self.has_body().then(|| self.revive_current()).flatten()
    }

    #[cold]
    fn revive_current(&self) -> Option<CodeAddr> {
        self.store().change(|ledger| ledger.revive(&self.owner.state))
    }
}

impl Clone for EntryOwner {
    fn clone(&self) -> Self {
        self.state.add_handle();
        Self { core: self.core.clone(), state: self.state.clone() }
    }
}

impl Drop for EntryOwner {
    fn drop(&mut self) {
        if self.state.drop_handle() && self.state.current().is_some() {
            self.core.retiring(|ledger| ledger.close_entry(&self.state));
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
        (f.debug_struct("Entry").field("cell", &state.address()))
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
        self.0.address()
    }

    /// Where the word leads now: a body, the fallback, or else zero. While the entry lives, that is
    /// good as far as item 3 of [the contract](crate::choosing#the-contract) says; [`Entry::hold`] keeps it for
    /// longer. Afterwards the word may lead to code that has been freed.
    #[inline]
    pub fn load(&self) -> CodeAddr {
        note_loaded(self.0.target())
    }
}

impl fmt::Debug for EntryCell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EntryCell").field(&self.load()).finish()
    }
}

#[cfg(all(test, not(loom), feature = "cranelift"))]
mod tests {
    use super::*;

    #[test]
    fn cell_that_machine_code_calls_never_leads_to_zero() {
        let entry = crate::CodeCache::new(Default::default()).unwrap().entry::<extern "C" fn()>();
        entry.expect_machine_calls();
        assert_eq!((entry.state().word(), entry.load()), (no_body::address(), None));
    }
}
