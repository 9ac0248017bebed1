//! Keeps the reserved part of the stacks out of a core dump. The process still dies of the same
//! signal, with the same registers.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{fs, mem, ptr, thread};

use super::limits::soft_limit;

/// Those that dump core, other than the two that the command has a use for.
const FATAL: [c_int; 8] = [
    libc::SIGABRT,
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGILL,
    libc::SIGFPE,
    libc::SIGTRAP,
    libc::SIGSYS,
    libc::SIGXCPU,
];

static PREVIOUS: OnceLock<[libc::sigaction; FATAL.len()]> = OnceLock::new();
static CRASHING: AtomicBool = AtomicBool::new(false);
static TRIMMED: AtomicBool = AtomicBool::new(false);

/// Handles the fatal signals, if a core could be written at all.
pub(crate) fn trim_core_dumps() {
    // The limit does not apply to a pipe or a socket.
    let is_collected = || {
        let pattern = fs::read("/proc/sys/kernel/core_pattern").unwrap_or_default();
        matches!(pattern.first(), Some(b'|' | b'@'))
    };
    if soft_limit(libc::RLIMIT_CORE as _) == Some(0) && !is_collected() {
        return;
    }
    // SAFETY: all zeros is a valid `sigaction`.
    let mut ours: libc::sigaction = unsafe { mem::zeroed() };
    let read = |signal| {
        let mut action = ours;
        // SAFETY: this only reads the disposition, into a valid place.
        unsafe { libc::sigaction(signal, ptr::null(), &raw mut action) };
        action
    };
    let previous = PREVIOUS.get_or_init(|| FATAL.map(read));
    ours.sa_sigaction = handle as *const () as usize;
    ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
    // SAFETY: the set is valid. No other handler then runs on the small alternate stack.
    unsafe { libc::sigfillset(&raw mut ours.sa_mask) };
    for (signal, previous) in FATAL.into_iter().zip(previous) {
        if previous.sa_sigaction != libc::SIG_IGN {
            // SAFETY: `handle` has the signature that `SA_SIGINFO` asks for and is async-signal-safe.
            unsafe { libc::sigaction(signal, &raw const ours, ptr::null_mut()) };
        }
    }
}

/// Never returns if another thread has crashed, since an exit would hide that.
pub(crate) fn await_crash() {
    while CRASHING.load(SeqCst) {
        thread::park();
    }
}

extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    if !CRASHING.swap(true, SeqCst) {
        continuations::trim_core_dump();
        for (signal, previous) in FATAL.into_iter().zip(PREVIOUS.get().into_iter().flatten()) {
            // SAFETY: it is the disposition that this signal had.
            unsafe { libc::sigaction(signal, previous, ptr::null_mut()) };
        }
        TRIMMED.store(true, SeqCst);
    }
    while !TRIMMED.load(SeqCst) {
        thread::yield_now();
    }
    // Rust's handler reports an overflow of the stack, and otherwise counts on the fault to recur. One
    // that names no address, or that `kill` has sent, may not.
    // SAFETY: the kernel passes a whole `siginfo_t`.
    let recurs = (1..libc::SI_KERNEL).contains(&unsafe { (*info).si_code });
    // SAFETY: `info` is valid for the read. The signal stays blocked until this handler returns.
    unsafe {
        if !recurs {
            libc::signal(signal, libc::SIG_DFL);
        }
        let thread = libc::syscall(libc::SYS_gettid);
        if libc::syscall(libc::SYS_rt_tgsigqueueinfo, libc::getpid(), thread, signal, info) != 0 {
            libc::raise(signal);
        }
    }
}
