//! What belongs to the host on each of its threads: its last error, and when the thread ends.

use std::cell::RefCell;
use windows_sys::Win32::Foundation::{GetLastError, SetLastError};

pub use keeping_errno as undisturbed;
pub use keeping_errno as using_thread_locals;
pub use std::thread::sleep;

/// Runs `work`, and puts the thread's last error back afterwards. Even reading a thread-local may clear it.
#[inline]
pub fn keeping_errno<R>(work: impl FnOnce() -> R) -> R {
    // SAFETY: it has no preconditions.
    let before = unsafe { GetLastError() };
    let result = work();
    // SAFETY: as above.
    unsafe { SetLastError(before) };
    result
}

pub(crate) struct ExitHook(fn());

impl ExitHook {
    pub(crate) const fn new(hook: fn()) -> Self {
        Self(hook)
    }

    /// Where every thread-local has a destructor, the first to be used goes last. So use those that the hook reads first.
    pub(crate) fn arm(&'static self) {
        struct Armed(RefCell<Vec<&'static ExitHook>>);
        impl Drop for Armed {
            fn drop(&mut self) {
                // At the end of the process, the threads that have been killed may hold any lock.
                if !super::have_other_threads_been_killed() {
                    self.0.take().iter().for_each(|hook| hook.0());
                }
            }
        }
        thread_local!(static ARMED: Armed = const { Armed(RefCell::new(Vec::new())) });
        let _is_exiting = ARMED.try_with(|Armed(armed)| {
            let mut armed = armed.borrow_mut();
            if !armed.iter().any(|&it| std::ptr::eq(it, self)) {
                armed.push(self);
            }
        });
    }
}
