//! What this crate knows about the current thread.

use std::cell::Cell;
use std::ptr;

use crate::fiber::Fiber;

pub(crate) struct Local {
    /// The fiber that is running, if any.
    pub(crate) innermost: Cell<*const Fiber>,
    /// Set for as long as the thread is one of a scheduler's carriers.
    #[cfg(feature = "scheduler")]
    pub(crate) worker: Cell<*const crate::scheduler::Worker>,
}

impl Local {
    const fn new() -> Self {
        Self {
            innermost: Cell::new(ptr::null()),
            #[cfg(feature = "scheduler")]
            worker: Cell::new(ptr::null()),
        }
    }

    /// This thread's. It must be fetched again after anything that may have migrated the caller.
    ///
    /// The compiler takes a thread-local's address for a constant, and would keep it across a
    /// switch. So this is never inlined, and has a side effect that stops two calls being merged.
    #[inline(never)]
    pub(crate) fn current<'a>() -> &'a Self {
        let local = LOCAL.with(ptr::from_ref);
        // SAFETY: an empty block does nothing.
        unsafe { std::arch::asm!("", options(nostack, preserves_flags)) };
        // SAFETY: it has no destructor, so it lasts as long as the thread, and it is not `Sync`.
        unsafe { &*local }
    }
}

#[cfg(not(loom))]
thread_local!(static LOCAL: Local = const { Local::new() });
#[cfg(loom)]
loom::thread_local!(static LOCAL: Local = Local::new());
