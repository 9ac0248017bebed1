//! Holding an address between loading it and calling it.

use super::entry::Entry;
use super::function::Function;
use stackwalk::{Anchor, Anchors, Carrier, CodeAddr, StackId};
use std::fmt;

/// Where an entry led, for the length of [`Entry::hold`].
pub struct Held<'a, F> {
    entry: &'a Entry<F>,
    address: CodeAddr,
    carrier: Carrier,
    stack: StackId,
}

impl<F> Entry<F> {
    /// Runs `work` with the address that a [call](Self::call) would go to now. Gives `None`, without
    /// running it, if there is neither a body nor a fallback.
    ///
    /// That body counts as a frame of the caller's stack until `work` returns. So `work` may keep the
    /// address anywhere, reach safepoints, block, park and be interrupted before it calls it, as long
    /// as it calls it on this stack. Unlike a [pin](Self::pin) it takes no lock.
    ///
    /// # Panics
    /// Unless the caller is [running in](Carrier::is_running_in) this cache's registry.
    #[inline]
    #[must_use = "`None` means that `work` did not run"]
    pub fn hold<R>(&self, carrier: Carrier, work: impl FnOnce(&Held<'_, F>) -> R) -> Option<R> {
        struct Pushed<'a>(Anchors, &'a Anchor);
        impl Drop for Pushed<'_> {
            fn drop(&mut self) {
                // SAFETY: `hold` pushed it on this stack, and `work` has left any block it entered.
                unsafe { self.0.pop(self.1) };
            }
        }

        let (anchors, stack) = (carrier.anchors(), carrier.stack_id());
        let address = self.target(carrier)?;
        let anchor = Anchor::holder(address);
        // SAFETY: `target` has checked that we run on that stack, and `Pushed` borrows the anchor.
        unsafe { anchors.push(&anchor) };
        let _pushed = Pushed(anchors, &anchor);
        Some(work(&Held { entry: self, address, carrier, stack }))
    }
}

impl<F> Held<'_, F> {
    /// The address: a body's first byte, or the fallback.
    #[inline]
    pub fn address(&self) -> CodeAddr {
        self.address
    }
}

impl<F: Function> Held<'_, F> {
    /// Calls it, even if it has been retired since.
    ///
    /// # Panics
    /// If the caller is blocked, or not on the stack that holds it.
    #[inline]
    pub fn call(&self, args: F::Args) -> F::Output {
        let store = self.entry.store();
        assert!(
            self.carrier.is_running_in(&store.registry)
                && self.carrier.stack_id() == self.stack
                && store.memory.ensure_not_forked().is_ok(),
            "a held address can be called only on the stack that holds it, and not while blocked"
        );
        // SAFETY: whoever published the body or set the fallback vouched for its type, and the anchor
        // keeps it for this stack.
        unsafe { F::call(self.address, args) }
    }
}

impl<F> fmt::Debug for Held<'_, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Held").field(&self.address).finish()
    }
}
