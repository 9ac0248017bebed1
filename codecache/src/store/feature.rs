//! How the cache calls on its features, of which it knows nothing else.
//!
//! Each feature is a folder, and `cache.rs` lists them. One hears nothing until it is first used, and a program that
//! never uses it does not link its methods.
//!
//! A new feature gets a folder above `code`, with its own `impl CodeCache`, `impl Entry` and `impl Region`. Its state is a
//! [`Feature`], listed in `CodeCache::with_no_feature_in_use`. If a setting starts it, `CodeCache::new` calls
//! `features.get` for it. Once it has been used, it hears of each publish, change, cycle, free and fork.

use super::{Store, Written};
use crate::error::Error;
use crate::ledger::{Dead, Ledger, Place};
use stackwalk::StackId;
use stackwalk::internal::fork::Locks;
use std::any::{Any, TypeId};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// The part of a cache that belongs to one feature. Its methods are called with no lock of the store held, unless they
/// say otherwise.
#[allow(unused_variables)]
pub(crate) trait Feature: Any + Send + Sync {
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

type State = dyn Any + Send + Sync;
type AsFeature = fn(&State) -> &dyn Feature;

/// One feature of one cache.
pub(crate) struct Listed {
    kind: TypeId,
    state: Box<State>,
    freeze: fn(&State) -> Box<dyn Locks + '_>,
    /// An `AsFeature`, once it is in use. Relaxed: whoever makes work for a feature then takes the ledger's lock, as whoever
    /// calls on it has.
    in_use: AtomicPtr<()>,
}

impl Listed {
    pub(crate) fn of<F: Feature + Default>() -> Self {
        Self {
            kind: TypeId::of::<F>(),
            state: Box::<F>::default(),
            // SAFETY: it is given that state.
            freeze: |state| unsafe { cast::<F>(state) }.freeze(),
            in_use: AtomicPtr::default(),
        }
    }
}

/// # Safety
/// `state` is an `F`.
#[inline]
unsafe fn cast<F>(state: &State) -> &F {
    // SAFETY: the caller has said so.
    unsafe { &*ptr::from_ref(state).cast() }
}

pub(crate) struct Features(pub(super) Vec<Listed>);

impl Features {
    /// It counts as in use from now on.
    #[inline]
    pub(crate) fn get<F: Feature>(&self) -> &F {
        let found = self.0.iter().find(|it| it.kind == TypeId::of::<F>());
        let Listed { state, in_use, .. } = found.expect("the cache was made with every feature");
        if in_use.load(Relaxed).is_null() {
            // SAFETY: it is given the state that it is stored beside.
            let as_feature: AsFeature = |state| unsafe { cast::<F>(state) };
            in_use.store(as_feature as *mut (), Relaxed);
        }
        // SAFETY: that is its kind.
        unsafe { cast(&**state) }
    }

    #[inline]
    pub(crate) fn used(&self) -> impl Iterator<Item = &dyn Feature> {
        self.0.iter().filter_map(|Listed { state, in_use, .. }| {
            // SAFETY: it is null, or what `get` has stored.
            let as_feature =
                unsafe { std::mem::transmute::<*mut (), Option<AsFeature>>(in_use.load(Relaxed)) };
            Some(as_feature?(&**state))
        })
    }

    pub(crate) fn freeze(&self) -> impl Sized {
        Vec::from_iter(self.0.iter().map(|it| (it.freeze)(&*it.state)))
    }
}
