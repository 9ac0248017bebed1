//! The real thing.

use std::time::Duration;

pub use super::plain::{Condvar, Mutex, MutexGuard, wait_for};
pub use std::cell::Cell;
pub(crate) use std::sync::RwLock;
pub use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, fence};
pub(crate) use std::{thread, thread_local};

pub const IS_MODEL: bool = false;

thread_local! {
    pub(crate) static CARRIER: Cell<*const ()> = const { Cell::new(std::ptr::null()) };
    pub(crate) static MEMBERSHIPS: Cell<*const ()> = const { Cell::new(std::ptr::null()) };
    pub(crate) static CALLS: Cell<*const ()> = const { Cell::new(std::ptr::null()) };
    pub(crate) static LAST_CALL: Cell<*const ()> = const { Cell::new(std::ptr::null()) };
}

/// Waits for another thread to finish a short step, at no cost to that thread.
#[derive(Default)]
pub struct Backoff {
    tries: u32,
}

impl Backoff {
    const SPINS: u32 = 200;
    const FIRST_NAP: Duration = Duration::from_micros(10);
    const NAP_DOUBLINGS: u32 = 6;

    pub fn snooze(&mut self) {
        match self.tries.checked_sub(Self::SPINS) {
            None => std::hint::spin_loop(),
            // The other thread may need this core. Yielding would give it a whole time slice.
            Some(naps) => {
                crate::sys::sleep(Self::FIRST_NAP * (1 << (naps / 4).min(Self::NAP_DOUBLINGS)))
            }
        }
        self.tries = self.tries.saturating_add(1);
    }
}

/// Tells a thread from every other that there has been. Unlike the standard library's id, it allocates nothing, and
/// can be had among a thread's last destructors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ThreadToken(u64);

impl ThreadToken {
    // Never inlined: a caller on a green stack may have been on another thread a moment ago.
    #[inline(never)]
    pub(crate) fn current() -> Self {
        /// Relaxed: it guards no data.
        static LAST: AtomicU64 = AtomicU64::new(0);
        thread_local!(static OWN: Cell<u64> = const { Cell::new(0) });
        crate::sys::using_thread_locals(|| {
            if OWN.get() == 0 {
                OWN.set(LAST.fetch_add(1, std::sync::atomic::Ordering::Relaxed) + 1);
            }
            Self(OWN.get())
        })
    }
}
