//! What belongs to the host on each of its threads: its last error, and when the thread ends.

use std::cell::Cell;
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

/// Where every thread-local has a destructor, the first to be used goes last. So use those that `hook` reads first.
pub(crate) fn at_thread_exit(hook: fn()) {
    struct Hook(Cell<fn()>);
    impl Drop for Hook {
        fn drop(&mut self) {
            // At the end of the process, the threads that have been killed may hold any lock.
            if !super::have_other_threads_been_killed() {
                self.0.get()();
            }
        }
    }
    thread_local!(static HOOK: Hook = Hook(Cell::new(|| ())));
    let _is_exiting = HOOK.try_with(|it| it.0.set(hook));
}
