//! The process: its forks, and the library that we may have been loaded in.

use std::mem;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed};

/// Relaxed: it changes only in a child, while that has one thread.
static FORKS: AtomicU32 = AtomicU32::new(0);
/// Relaxed, for the same reason.
static FORKING_THREAD: AtomicUsize = AtomicUsize::new(0);

/// The `pthread_t` of the thread that this process began with, if it was forked.
pub(super) fn forking_thread() -> usize {
    FORKING_THREAD.load(Relaxed)
}

/// Changes in a forked child. It is right from the first call of `settle_in`.
#[inline]
pub fn forks() -> u32 {
    FORKS.load(Relaxed)
}

/// Comes before anything of ours that outlasts a call.
pub fn settle_in() {
    extern "C" fn count() {
        FORKS.fetch_add(1, Relaxed);
        FORKING_THREAD.store(super::thread::pthread_self(), Relaxed);
        super::suspend::forget_requests();
    }
    static COUNT: InChild = InChild::new(count);
    if COUNT.register() {
        super::undisturbed(stay_loaded);
    }
}

/// A function that a forked child runs before `fork` returns.
pub(crate) struct InChild([Option<unsafe extern "C" fn()>; 3], AtomicBool);

impl InChild {
    pub(crate) const fn new(hook: extern "C" fn()) -> Self {
        Self([None, None, Some(hook)], AtomicBool::new(false))
    }

    /// With two that the forking thread runs in the parent, before the fork and after it.
    pub(crate) const fn around(
        before: extern "C" fn(),
        after: extern "C" fn(),
        hook: extern "C" fn(),
    ) -> Self {
        Self([Some(before), Some(after), Some(hook)], AtomicBool::new(false))
    }

    /// Says whether it had not been. Threads that race both register it, since one that waited for the
    /// other could be left waiting by a fork.
    pub(crate) fn register(&self) -> bool {
        // Relaxed: the C library's own lock orders the registration before any fork.
        let is_new = !self.1.load(Relaxed);
        // SAFETY: the hooks are safe to call, and stay mapped.
        if is_new && unsafe { libc::pthread_atfork(self.0[0], self.0[1], self.0[2]) } == 0 {
            self.1.store(true, Relaxed);
        }
        is_new
    }
}

/// Makes `dlclose` leave this library mapped. Our handler may be chained to by a later one, and threads of
/// the host's keep destructors of ours and of std's, so there is no moment at which it could safely go.
fn stay_loaded() {
    // SAFETY: all zeros is a valid `Dl_info`, and `dladdr` only fills it in.
    let object_at = |address: usize| unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        (libc::dladdr(address as *const _, &mut info) != 0).then_some(info)
    };
    // SAFETY: `getauxval` has no preconditions.
    let program = object_at(unsafe { libc::getauxval(libc::AT_PHDR) } as usize);
    if let Some(ours) = object_at(stay_loaded as *const () as usize)
        && program.is_none_or(|program| program.dli_fbase != ours.dli_fbase)
    {
        // SAFETY: the name is the loader's own, and nothing is loaded.
        unsafe {
            libc::dlopen(ours.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE)
        };
    }
}
