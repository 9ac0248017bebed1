//! Continuations whose handles were probably lost with another stack.
//!
//! A stack that is dropped without unwinding never drops the continuations that it owns, so their
//! frames would hold code for ever. But without its destructors they cannot be told from those that
//! it moved out, which must keep working. So they keep their frames until the registry's last resort.
//!
//! | a continuation is | from when |
//! | --- | --- |
//! | *nested* in a stack | that stack resumes it through a handle that lies there |
//! | an *orphan* | that stack's frames go without unwinding |
//! | *forfeited* | the last resort discards an orphan's frames, which orphans those nested in it |
//!
//! 1. A continuation that is in the table runs only beneath the stack that it is nested in. That
//!    stack has its frames meanwhile, so an orphan never runs.
//! 2. Before any other resume, and before its fiber is unwound or destroyed, it leaves the table.
//!    Frames are discarded under the same lock, so it then knows whether it still has them.
//!
//! The table has at most one record for each dedicated stack in use.

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use stackwalk::{Carrier, Registry, Stack, StackAddr, StackId};

use super::{Fiber, StackMemory};

/// Stacks nest across pools, so all the pools of a registry must find the same table.
static TABLES: Mutex<Vec<Weak<Orphans>>> = Mutex::new(Vec::new());

/// What a continuation knows of its own record.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Nesting {
    None,
    /// It was last resumed so, and may have been orphaned or forfeited since.
    In {
        parent: StackId,
        handle: StackAddr,
    },
    Forfeited,
}

/// Each record is a second handle to a continuation's stack, under that stack's slot. The first may
/// have moved, or lie in memory that has been reused.
#[derive(Default)]
struct Table {
    nested: BTreeMap<(StackId, usize), ManuallyDrop<Stack>>,
    orphans: BTreeMap<usize, ManuallyDrop<Stack>>,
}

impl Table {
    fn orphan_children(&mut self, parent: StackId) {
        let children = self.nested.extract_if((parent, 0)..=(parent, usize::MAX), |_, _| true);
        self.orphans.extend(children.map(|((_, slot), stack)| (slot, stack)));
    }
}

/// The nested and orphaned continuations of one registry.
pub(crate) struct Orphans {
    registry: Registry,
    table: Mutex<Table>,
    /// The registry holds it only weakly.
    _last_resort: Arc<dyn Fn() -> bool + Send + Sync>,
}

impl Orphans {
    pub(super) fn of(registry: &Registry) -> Arc<Self> {
        // Declared first, so that no registry is dropped under the lock.
        let live: Vec<Arc<Self>>;
        let mut tables = TABLES.lock();
        live = tables.iter().filter_map(Weak::upgrade).collect();
        if let Some(found) = live.iter().find(|orphans| orphans.registry == *registry) {
            return Arc::clone(found);
        }
        let orphans = Arc::new_cyclic(|this: &Weak<Self>| {
            let this = this.clone();
            let forfeit = Arc::new(move || this.upgrade().is_some_and(|it| it.forfeit_all()));
            registry.add_last_resort(Arc::downgrade(&forfeit) as _);
            Self { registry: registry.clone(), table: Mutex::default(), _last_resort: forfeit }
        });
        *tables = live.iter().chain([&orphans]).map(Arc::downgrade).collect();
        orphans
    }

    /// Notes that `carrier` is about to resume `fiber` through a handle at `handle`.
    ///
    /// # Safety
    /// As for [`remove`](Self::remove). The fiber runs only if the result is not `Forfeited`, and
    /// keeps rule 2.
    pub(crate) unsafe fn record(
        &self,
        fiber: &Fiber,
        last: Nesting,
        carrier: Carrier,
        handle: StackAddr,
    ) -> Nesting {
        // SAFETY: we own the parked fiber, and `last` is its latest nesting.
        let nesting = unsafe { self.remove(fiber, last) };
        let bounds = carrier.stack_bounds();
        // Only our own stacks report their drop, so a record for any other would be waste.
        if nesting == Nesting::Forfeited || !bounds.contains(handle) || !StackMemory::fits(bounds) {
            return nesting;
        }
        // SAFETY: the record goes before the fiber does (rule 2), and is used only while the fiber
        // cannot run (rule 1).
        let (parent, stack) = (carrier.stack_id(), unsafe { fiber.alias_stack() });
        self.table.lock().nested.insert((parent, stack.id().slot()), stack);
        Nesting::In { parent, handle }
    }

    /// Takes `fiber` out of the table. The result is `None` or `Forfeited`.
    ///
    /// # Safety
    /// The caller owns the fiber, which is not running. `last` is the latest result for it.
    #[inline]
    pub(crate) unsafe fn remove(&self, fiber: &Fiber, last: Nesting) -> Nesting {
        let Nesting::In { parent, .. } = last else { return last };
        // SAFETY: we own the fiber, and it is not running (fiber rule 1).
        let slot = unsafe { fiber.stack_id() }.slot();
        let mut table = self.table.lock();
        let record = table.nested.remove(&(parent, slot)).or_else(|| table.orphans.remove(&slot));
        if record.is_some() { Nesting::None } else { Nesting::Forfeited }
    }

    /// Orphans the continuations nested in `parent`, unless it has ended and so dropped its own.
    ///
    /// # Safety
    /// The caller owns `parent`, which will never run again.
    #[inline]
    pub(crate) unsafe fn orphan_children(&self, parent: &Fiber) {
        // SAFETY: we own the fiber, and it is not running (fiber rule 1).
        if let Some(parent) = unsafe { (!parent.has_ended()).then(|| parent.stack_id()) } {
            self.table.lock().orphan_children(parent);
        }
    }

    /// Says whether there were any. Their memory stays as it is: a handle may have survived, and
    /// until that is dropped, safe code may point into its stack.
    fn forfeit_all(&self) -> bool {
        let mut any = false;
        // One for each turn of the lock, since a carrier that waits for it answers no walk.
        loop {
            let mut table = self.table.lock();
            let Some((_, mut stack)) = table.orphans.pop_first() else { return any };
            table.orphan_children(stack.id());
            stack.discard_frames();
            any = true;
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::{Continuation, StackConfig, StackPool};

    #[test]
    fn only_a_live_nested_continuation_has_a_record() {
        let registry = Registry::new();
        let pool = StackPool::new(&registry, StackConfig::default()).unwrap();
        let orphans = Orphans::of(&registry);
        let records = move || {
            let table = orphans.table.lock();
            table.nested.len() + table.orphans.len()
        };
        let of_inner = pool.clone();
        let outer = Continuation::new(&pool, move |_, carrier| {
            let new = || Continuation::new(&of_inner, |s, ()| (0..2).for_each(|_| s.suspend(())));
            let [mut ends, mut dropped, mut boxed] = [(); 3].map(|()| new().unwrap());
            for inner in [&mut ends, &mut dropped, &mut boxed] {
                inner.resume(carrier, ());
            }
            assert_eq!(records(), 3);
            (0..2).for_each(|_| _ = ends.resume(carrier, ()));
            drop(dropped);
            let mut boxed = Box::new(boxed);
            boxed.resume(carrier, ());
            assert_eq!(records(), 0);
        });
        // Its handle lies on the thread's own stack, which needs no record.
        let mut outer = outer.unwrap();
        registry.attach(|carrier| outer.resume(carrier, carrier)).unwrap();
    }
}
