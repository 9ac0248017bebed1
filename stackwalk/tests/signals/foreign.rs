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

/// As `pthread_sigqueue`, which musl lacks.
fn queue_to_self(signal: Signal, value: usize) {
    // The words of a `siginfo_t`: the number, the code, the sender and the value.
    let (number, mut info) = (signal.number(), [0_usize; 16]);
    info[..4].copy_from_slice(&[number as usize, libc::SI_QUEUE as u32 as usize, 0, value]);
    // SAFETY: `info` has the size of a `siginfo_t`, and the thread is the caller.
    let status = unsafe {
        let thread = libc::syscall(libc::SYS_gettid);
        libc::syscall(libc::SYS_rt_tgsigqueueinfo, libc::getpid(), thread, number, &raw const info)
    };
    assert_eq!(status, 0);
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

/// Where the sampler's callback runs if the host's handler has asked for an alternate stack of `size`.
fn callback_is_on_an_alternate_stack_of(size: usize) -> bool {
    static HOST_IS_ON_IT: AtomicBool = AtomicBool::new(false);
    fn is_on_it() -> bool {
        // SAFETY: the call only fills `stack` in, and is async-signal-safe.
        unsafe {
            let mut stack: libc::stack_t = std::mem::zeroed();
            libc::sigaltstack(std::ptr::null(), &mut stack);
            stack.ss_flags & libc::SS_ONSTACK != 0
        }
    }
    extern "C" fn host(_: c_int) {
        HOST_IS_ON_IT.store(is_on_it(), SeqCst);
    }
    let number = unshared_number();
    set_handler(number, host as *const (), libc::SA_ONSTACK);

    let sampled = move || {
        // The lower half shows an overflow.
        let memory = vec![0xaa_u8; 2 * size].leak();
        let stack =
            libc::stack_t { ss_sp: memory[size..].as_mut_ptr().cast(), ss_flags: 0, ss_size: size };
        let mut former = stack;
        // SAFETY: the memory is leaked.
        assert_eq!(unsafe { libc::sigaltstack(&stack, &mut former) }, 0);
        // Only now: on a processor with large registers, the stack that Rust gave this thread is too small.
        let signal = Signal::install(number).unwrap();
        let place = Arc::new(AtomicUsize::new(0));
        let noted = place.clone();
        let large_callback = move |_: &Interrupt<'_>| {
            std::hint::black_box(&mut [0_u8; 14 << 10]);
            noted.store(1 + usize::from(is_on_it()), SeqCst);
        };
        let sampler = stackwalk::signal::Sampler::new(signal, MILLISECOND).unwrap();
        // SAFETY: the callback makes one async-signal-safe call, and stores to an atomic.
        let registration = unsafe { sampler.register(large_callback) }.unwrap();
        spin_until(|| place.load(SeqCst) != 0);
        drop(registration);
        // SAFETY: the signal has a handler.
        unsafe { libc::raise(number) };
        assert!(HOST_IS_ON_IT.swap(false, SeqCst), "the host's handler lost its alternate stack");
        assert!(memory[..size].iter().all(|&byte| byte == 0xaa), "the alternate stack overflowed");
        // SAFETY: it was this thread's. A sanitizer unmaps whichever one the thread ends with.
        assert_eq!(unsafe { libc::sigaltstack(&former, std::ptr::null_mut()) }, 0);
        place.load(SeqCst) == 2
    };
    thread::spawn(sampled).join().unwrap()
}

#[test]
fn callback_leaves_the_hosts_alternate_stack_unless_it_is_large() {
    assert!(!callback_is_on_an_alternate_stack_of(stackwalk::signal::stack_room()));
    assert!(callback_is_on_an_alternate_stack_of(128 << 10));
}
