//! A registry in a forked child (rule 19).
//!
//! By default the child leaves it alone, since a thread that did not come along may hold its locks. Only the
//! forking thread's own blocking, waking and leaving go on working, so that it can use new registries.

use crate::plant;
use crate::registry::FrozenList;
use crate::registry::Registry;
use crate::sync::Ordering::Relaxed;
use crate::sync::forks;
use std::fmt;

/// A registry between two changes, with no walk open. Drop it in the parent.
#[must_use = "dropping it lets the registry go on"]
pub struct Frozen<'a> {
    registry: &'a Registry,
    carriers: FrozenList<'a>,
    _other_locks: Box<dyn Held + 'a>,
}

trait Held {}
impl<T> Held for T {}

impl Registry {
    /// Holds the registry still for a `fork` whose child is to go on with it. Gives `None` if a walk is open.
    ///
    /// Until the result is dropped, the caller must not block, attach, walk or register a stack.
    #[doc(hidden)]
    pub fn freeze(&self) -> Option<Frozen<'_>> {
        let shared = &*self.shared;
        let carriers = shared.carriers.freeze()?;
        let other_locks = Box::new((shared.stacks.freeze(), shared.freeze_lists()));
        Some(Frozen { registry: self, carriers, _other_locks: other_locks })
    }
}

impl Frozen<'_> {
    /// Makes the registry the child's. It keeps the caller's stacks and the parked ones. Other threads'
    /// carriers have gone, and the stacks that they had mounted have no frames.
    ///
    /// # Safety
    /// The process has forked since the registry was frozen, and the caller is the child's only thread.
    pub unsafe fn take_over(mut self) {
        let own = self.registry.record_of_thread();
        self.carriers.keep_only(own);
        self.registry.shared.carriers.make_way.forget_sleepers();
        // SAFETY: the chain is this thread's.
        let mut chain = Vec::from_iter(
            own.into_iter().flat_map(|it| unsafe { it.top().chain() }.map(std::ptr::from_ref)),
        );
        chain.sort_unstable();
        plant!(GiveUpOwnChain => chain.clear());
        let stacks = &self.registry.shared.stacks;
        for slot in (0..stacks.len()).map(|index| stacks.slot(index)) {
            let word = slot.own_word();
            if word.is_claimed() {
                // A claimant changes nothing but by single stores, each of which leaves the stack whole. Made
                // dirty, it would count as having been diverted (rule 20).
                slot.publish(word.unclaimed());
            } else if word.is_mounted() && chain.binary_search(&std::ptr::from_ref(slot)).is_err() {
                slot.forget_frames();
                slot.publish(stacks.mark_dirty(word).finished());
            }
        }
        self.registry.shared.forks.store(forks(), Relaxed);
    }
}

impl fmt::Debug for Frozen<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Frozen").finish_non_exhaustive()
    }
}
