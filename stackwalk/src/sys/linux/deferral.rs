//! Suspending a thread that waits for a mutex under ThreadSanitizer.
//!
//! The sanitizer puts its own handler in place of ours, and holds a signal back until the thread next passes through a
//! call that it intercepts. One that waits for a mutex would not answer until it had that mutex, which the suspender
//! may hold. Such a thread is in the C library and has none of the sanitizer's locks, so it can stop at once.

use super::inspect::is_wait_for_a_mutex;
use super::signal::is_ours;
use super::{Context, Refused, check, keeping_errno, suspend};
use crate::sys::ThreadSanitizer;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// The same for every signal. Relaxed: it is code, and is stored before the system call that leads to its use.
static SANITIZERS_HANDLER: AtomicUsize = AtomicUsize::new(0);

/// Our handler has just been installed for `signal`, by way of the C library.
pub(super) fn get_ahead_of_the_sanitizer(signal: c_int) -> Result<(), Refused> {
    /// The kernel's: the handler, its flags, its way back and its mask.
    type Action = [usize; 4];
    let exchange = |new: *const Action, old: *mut Action| {
        // SAFETY: each is null or valid, and the last argument is the size of the kernel's mask.
        check("rt_sigaction", unsafe {
            libc::syscall(libc::SYS_rt_sigaction, signal, new, old, 8_usize)
        })
    };
    // Instrumented code must not run at any instruction of the sanitizer.
    if !ThreadSanitizer::sees_only_the_host() {
        return Ok(());
    }
    let (mut action, ours) = (Action::default(), stop_or_defer as Handler as usize);
    exchange(ptr::null(), &mut action)?;
    if action[0] != ours {
        SANITIZERS_HANDLER.store(std::mem::replace(&mut action[0], ours), Relaxed);
    }
    exchange(&action, ptr::null_mut())
}

extern "C" fn stop_or_defer(signal: c_int, info: *mut libc::siginfo_t, frame: *mut c_void) {
    // SAFETY: `frame` is this handler's third argument.
    let context = unsafe { Context::new(frame.cast()) };
    let (call, arguments) = context.restarted_call();
    let can_stop = call == libc::SYS_futex as usize && is_wait_for_a_mutex(arguments);
    // SAFETY: the kernel has passed it.
    if can_stop && unsafe { is_ours(info) } {
        keeping_errno(|| suspend::freeze_if_asked(context));
    }
    // The signal may stand for a callback too.
    // SAFETY: it was installed with `SA_SIGINFO`, as ours was.
    unsafe {
        std::mem::transmute::<usize, Handler>(SANITIZERS_HANDLER.load(Relaxed))(signal, info, frame)
    }
}
