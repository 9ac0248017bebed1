//! Living beside a host that has handlers and timers of its own.

use std::ffi::{c_int, c_void};

use super::sampler::counting;
use super::*;

fn set_handler(number: i32, handler: *const (), flags: c_int) {
    // SAFETY: callers pass an async-signal-safe handler that matches the flags.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (handler as usize, flags | libc::SA_RESTART);
        assert_eq!(libc::sigaction(number, &action, std::ptr::null_mut()), 0);
    }
}

fn queue_to_self(signal: Signal, value: usize) {
    let value = libc::sigval { sival_ptr: value as *mut c_void };
    // SAFETY: the thread is the caller, so it exists.
    assert_eq!(unsafe { libc::pthread_sigqueue(libc::pthread_self(), signal.number(), value) }, 0);
}

#[test]
fn foreign_signal_reaches_the_previous_handler_once_with_its_value() {
    static SUM: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn host(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
        // SAFETY: the signal was queued with a value.
        SUM.fetch_add(unsafe { (*info).si_value() }.sival_ptr.addr(), SeqCst);
    }
    let number = unshared_number();
    set_handler(number, host as *const (), libc::SA_SIGINFO);
    Signal::install(number).unwrap();
    let signal = Signal::install(number).unwrap();

    queue_to_self(signal, 42);
    let counters = signal.counters();
    assert_eq!((SUM.load(SeqCst), counters.foreign, counters.own), (42, 1, 0));
}

#[test]
fn stray_signal_runs_no_callback_and_kills_nobody() {
    let signal = unshared_signal();
    let (tally, _registration) = counting(signal, Duration::from_secs(3600)).unwrap();
    for value in [0, 1, 2, usize::MAX] {
        queue_to_self(signal, value);
    }
    // SAFETY: the signal has a handler.
    unsafe { libc::raise(signal.number()) };
    assert_eq!((tally.get(), signal.counters().foreign), (0, 5));
}

#[test]
fn late_signal_of_ours_does_not_reach_the_next_registration() {
    let signal = unshared_signal();
    let interrupter = stackwalk::signal::Interrupter::start(signal, MILLISECOND).unwrap();
    mask(libc::SIG_BLOCK, signal);
    // SAFETY: the callback does nothing.
    let first = unsafe { interrupter.register(|_| ()) }.unwrap();
    spin_until(|| is_pending(signal));
    drop((first, interrupter));

    let (tally, _second) = counting(signal, Duration::from_secs(3600)).unwrap();
    mask(libc::SIG_UNBLOCK, signal);
    let counters = signal.counters();
    assert_eq!((tally.get(), counters.own, counters.foreign), (0, 0, 0));
    assert!(counters.dropped > 0);
}

#[test]
fn hosts_sigprof_timer_and_our_sampler_each_get_their_own() {
    static HOST_TICKS: AtomicU64 = AtomicU64::new(0);
    extern "C" fn host(_: c_int) {
        HOST_TICKS.fetch_add(1, SeqCst);
    }
    fn set_host_timer(tv_usec: i64) {
        let period = libc::timeval { tv_sec: 0, tv_usec };
        let timer = libc::itimerval { it_interval: period, it_value: period };
        // SAFETY: the pointer is valid for the call.
        let status = unsafe { libc::syscall(libc::SYS_setitimer, libc::ITIMER_PROF, &timer, 0) };
        assert_eq!(status, 0);
    }
    set_handler(libc::SIGPROF, host as *const (), 0);
    let signal = Signal::for_sampling().unwrap();

    let (tally, registration) = counting(signal, MILLISECOND).unwrap();
    tally.await_more(10);
    assert_eq!(HOST_TICKS.load(SeqCst), 0, "the host got our samples");

    set_host_timer(1000);
    spin_until(|| HOST_TICKS.load(SeqCst) >= 10);
    tally.await_more(10);

    drop(registration);
    let (own, ticks) = (signal.counters().own, HOST_TICKS.load(SeqCst));
    spin_until(|| HOST_TICKS.load(SeqCst) >= ticks + 10);
    set_host_timer(0);
    assert_eq!(signal.counters().own, own, "we took the host's samples");
    spin_until(|| signal.counters().foreign == HOST_TICKS.load(SeqCst));
}
