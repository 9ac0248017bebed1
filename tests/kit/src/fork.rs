//! Tests that go on in a forked child.

use stackwalk::blocking;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Gives the child's id in the parent.
pub fn fork() -> Option<libc::pid_t> {
    // SAFETY: the C library's allocator is usable in a child, and the rest is under test.
    match unsafe { libc::fork() } {
        -1 => panic!("cannot fork: {}", std::io::Error::last_os_error()),
        0 => {
            // SAFETY: it only ends a child that hangs.
            unsafe { libc::alarm(100) };
            None
        }
        child => Some(child),
    }
}

/// Runs `test` in the child and ends it, or in the parent waits for that.
pub fn join(child: Option<libc::pid_t>, test: impl FnOnce()) {
    let Some(child) = child else {
        let failed = catch_unwind(AssertUnwindSafe(test)).is_err();
        // SAFETY: it ends the child.
        unsafe { libc::_exit(failed.into()) };
    };
    let mut status = -1;
    // SAFETY: the child is ours.
    while blocking(|| unsafe { libc::waitpid(child, &mut status, 0) }) != child {}
    assert_eq!(status, 0);
}
