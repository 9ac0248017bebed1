//! What belongs to the host on each of its threads: `errno`, cancellation, and when the thread ends.

use super::timespec;
use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

/// Runs `work`, which stays on this thread, and puts `errno` back afterwards.
#[inline]
pub fn keeping_errno<R>(work: impl FnOnce() -> R) -> R {
    // SAFETY: the address of this thread's `errno` is always valid.
    let errno = unsafe { libc::__errno_location() };
    // SAFETY: as above.
    let before = unsafe { errno.read() };
    let result = work();
    // SAFETY: as above.
    unsafe { errno.write(before) };
    result
}

/// As [`keeping_errno`], and a request to cancel the thread waits until `work` is over.
#[inline]
pub fn undisturbed<R>(work: impl FnOnce() -> R) -> R {
    // `libc` has no binding on Linux. The number is the same in glibc and musl.
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    unsafe extern "C" {
        fn pthread_setcancelstate(state: c_int, before: *mut c_int) -> c_int;
    }
    struct Restore(c_int);
    impl Drop for Restore {
        fn drop(&mut self) {
            // SAFETY: the state is one that the call gave.
            unsafe { pthread_setcancelstate(self.0, &mut 0) };
        }
    }
    let mut restore = Restore(0);
    // SAFETY: the place is valid for the call.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut restore.0) };
    keeping_errno(work)
}

/// For `work` that only uses thread-locals, which here leave `errno` alone.
#[inline(always)]
pub fn using_thread_locals<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Unlike the standard library's, it is no cancellation point, and keeps `errno`.
pub fn sleep(time: Duration) {
    let mut left = timespec(time);
    let left = &raw mut left;
    // SAFETY: the kernel reads the time, and if a signal cuts it short, writes what is left.
    let nap = || unsafe { libc::syscall(libc::SYS_nanosleep, left, left) };
    let was_cut_short = || std::io::Error::last_os_error().raw_os_error() == Some(libc::EINTR);
    keeping_errno(|| while nap() != 0 && was_cut_short() {});
}

/// A function that a thread runs as it ends, however it does.
///
/// It is the destructor of a key. So `exit` does not run it, and if another key's destructor arms it again, it runs
/// again.
pub(crate) struct ExitHook {
    hook: fn(),
    key: AtomicU64,
}

impl ExitHook {
    pub(crate) const fn new(hook: fn()) -> Self {
        Self { hook, key: AtomicU64::new(u64::MAX) }
    }

    /// For the calling thread.
    pub(crate) fn arm(&self) {
        unsafe extern "C" fn run(hook: *mut c_void) {
            // SAFETY: it is the value below.
            unsafe { std::mem::transmute::<*mut c_void, fn()>(hook)() }
        }
        // Pairs with the Release below.
        let key = self.key.load(Acquire).try_into().ok().or_else(|| {
            let mut key = 0;
            // SAFETY: `key` is valid for the call, and this library stays loaded.
            (unsafe { libc::pthread_key_create(&mut key, Some(run)) } == 0).then_some(())?;
            // Threads that race each make one, and all of those work.
            let _lost = self.key.compare_exchange(u64::MAX, key.into(), Release, Relaxed);
            Some(key)
        });
        if let Some(key) = key {
            // SAFETY: no key is ever deleted.
            unsafe { libc::pthread_setspecific(key, self.hook as *const c_void) };
        }
    }
}
