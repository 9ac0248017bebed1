//! How the cache calls on its features, of which it knows nothing else.
//!
//! Each feature is a folder, and `CodeCache::new` lists them. One hears nothing until it is first used.

use super::{Store, Written};
use crate::config::Config;
use crate::error::Error;
use crate::ledger::{Dead, Ledger, Place};
use stackwalk::StackId;
use stackwalk::internal::fork::Locks;
use std::any::{Any, TypeId};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The part of a cache that belongs to one feature. Its methods are called with no lock of the store held, unless they
/// say otherwise.
#[allow(unused_variables)]
pub(crate) trait Feature: Any + Send + Sync {
    /// Whether these settings use it from the start.
    fn is_configured(&self, config: &Config) -> bool {
        false
    }

    /// These have been written, and are about to be made runnable. After an error none is published.
    fn publishing(&self, store: &Store, bodies: &[Written<'_>]) -> Result<(), Error> {
        Ok(())
    }

    /// [Some bodies](Ledger::changed) have changed, under the lock that is still held.
    fn changed(&self, store: &Store, ledger: &mut Ledger) {}

    /// Makes code agree with the entries, on every core. After an error no cycle walks until a later call succeeds.
    fn relink(&self, store: &Store) -> Result<(), Error> {
        Ok(())
    }

    /// These data words may have changed.
    fn patched(&self, store: &Store, words: &[Place]) {}

    /// Adds to what a walk for this cache does.
    fn adjust_walk(&self, store: &Store, options: &mut stackwalk::WalkOptions) {}

    /// If it has walks look for pointers: what marks by them.
    fn pointer_marker(&self) -> Option<&dyn PointerMarker> {
        None
    }

    /// A cycle has taken its candidates, and is about to walk.
    fn marking_begins(&self, store: &Store) {}

    /// That cycle has accounted for every stack.
    fn marking_ends(&self, store: &Store) {}

    /// These are still intact, and their memory and slots are about to be reused. Some were never published.
    fn freeing(&self, store: &Store, dead: &[Dead]) {}

    /// Takes its locks, across a fork. They come before those of the store.
    fn freeze(&self) -> Box<dyn Locks + '_>;
}

/// Hears of each stack that a cycle walks, with the words on it that lead outside the cache's memory, sorted and distinct.
/// Each call replaces what was known of that stack's slot.
pub(crate) trait PointerMarker: Sync {
    /// The stack is parked, and has these until it is walked again.
    fn summarise(&self, store: &Store, stack: StackId, pointers: &[usize]);

    /// They count for this cycle alone.
    fn mark(&self, store: &Store, stack: StackId, pointers: &[usize]);

    /// Every stack that had this slot before `current` has ended.
    fn supersede(&self, store: &Store, current: StackId);
}

/// Each with whether it is in use. Relaxed: whoever makes work for a feature then takes the ledger's lock, as whoever
/// calls on it has.
pub(crate) struct Features(Vec<(AtomicBool, TypeId, Box<dyn Feature>)>);

impl Features {
    pub(super) fn new(all: Vec<Box<dyn Feature>>, config: &Config) -> Self {
        Self(
            all.into_iter()
                .map(|it| (it.is_configured(config).into(), (&*it as &dyn Any).type_id(), it))
                .collect(),
        )
    }

    /// It counts as in use from now on.
    #[inline]
    pub(crate) fn get<F: Feature>(&self) -> &F {
        let found = self.0.iter().find(|(_, kind, _)| *kind == TypeId::of::<F>());
        let (is_used, _, feature) = found.expect("the cache was made with every feature");
        if !is_used.load(Relaxed) {
            is_used.store(true, Relaxed);
        }
        // SAFETY: that is its type.
        unsafe { &*std::ptr::from_ref(&**feature).cast() }
    }

    #[inline]
    pub(crate) fn used(&self) -> impl Iterator<Item = &dyn Feature> {
        self.0.iter().filter(|(is_used, ..)| is_used.load(Relaxed)).map(|(.., it)| &**it)
    }

    pub(crate) fn freeze(&self) -> impl Sized {
        Vec::from_iter(self.0.iter().map(|(.., it)| it.freeze()))
    }
}
