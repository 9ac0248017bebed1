//! The steps of a mount and an unmount, at which a test can halt a carrier.

use std::cell::RefCell;

/// What a carrier has just done.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    /// It has said that it is mounting. Its stack pointer is not yet published.
    MountBegun,
    /// It has read whether a walk is open.
    MountDecided,
    /// During a walk, it has claimed the stack.
    MountClaimed,
    /// During a walk, it has passed the barrier, and still holds the claim.
    MountBarrierPassed,
    /// The stack's word says mounted, but it is on no chain: OpenJ9's window.
    MountPublished,
    /// The stack is on the chain.
    MountLinked,
    /// It counts as running, but has yet to switch.
    MountEnded,
    /// It has switched back, but still counts as running the stack.
    SwitchedBack,
    /// It has answered any walk, or forgotten the frames of a stack that has ended.
    UnmountDecided,
    /// The stack's word says parked, or finished, but it is still on the chain.
    UnmountPublished,
    /// The stack is off the chain, and the switch is over.
    UnmountUnlinked,
}

type Watcher = Box<dyn FnMut(Step)>;

thread_local!(static WATCHER: RefCell<Option<Watcher>> = const { RefCell::new(None) });

/// From now on this thread calls `watcher` at each step. It must not mount or reach a safepoint.
pub fn watch_steps(watcher: impl FnMut(Step) + 'static) {
    WATCHER.set(Some(Box::new(watcher)));
}

impl Step {
    // Never inlined: the compiler would reuse the thread-local's address after a migration.
    #[inline(never)]
    pub(crate) fn reached(self) {
        WATCHER.with_borrow_mut(|watcher| watcher.as_mut().map(|watcher| watcher(self)));
    }
}
