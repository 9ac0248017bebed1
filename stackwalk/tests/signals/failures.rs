//! Bad arguments, and system calls that fail as they do under a container's seccomp profile.

use stackwalk::signal::{Error, Interrupter, Sampler};
use testkit::seccomp::denying;

use super::sampler::counting;
use super::*;

#[track_caller]
fn assert_names<T>(outcome: Result<T, Error>, call: &str) {
    let message = outcome.err().expect("the call was denied").to_string();
    assert_eq!(message, format!("{call} failed: Operation not permitted (os error 1)"));
}

#[test]
fn unusable_signal_numbers_are_refused() {
    for number in [i32::MIN, -1, 0, libc::SIGKILL, libc::SIGSTOP, libc::SIGSEGV, 65, i32::MAX] {
        assert!(matches!(Signal::install(number), Err(Error::UnusableSignal(n)) if n == number));
    }
}

#[test]
fn too_short_a_period_is_refused() {
    let period = Duration::from_nanos(1);
    assert!(matches!(Sampler::new(shared_signal(), period), Err(Error::PeriodTooShort)));
    assert!(matches!(Interrupter::start(shared_signal(), period), Err(Error::PeriodTooShort)));
}

#[test]
#[cfg_attr(target_arch = "aarch64", ignore = "needs seccomp, which emulation lacks")]
fn failed_timer_call_is_named_and_leaks_no_timer() {
    let signal = shared_signal();
    for (call, name) in
        [(libc::SYS_timer_create, "timer_create"), (libc::SYS_timer_settime, "timer_settime")]
    {
        denying(&[call], || {
            assert_names(counting(signal, MILLISECOND), name);
            assert_eq!(timers_of(Thread::current().unwrap().id()), 0);
        });
    }
}

#[test]
#[cfg_attr(target_arch = "aarch64", ignore = "needs seccomp, which emulation lacks")]
fn failed_thread_creation_is_named() {
    let signal = shared_signal();
    denying(&[libc::SYS_clone, libc::SYS_clone3], || {
        // The C library chooses the cause: musl gives `EAGAIN` for every failure.
        let message = Interrupter::start(signal, MILLISECOND).err().unwrap().to_string();
        assert!(message.starts_with("pthread_create failed: "), "{message}");
    });
}

#[test]
#[cfg_attr(target_arch = "aarch64", ignore = "needs seccomp, which emulation lacks")]
fn failed_installation_is_named_and_can_be_repeated() {
    let number = unshared_number();
    assert_names(denying(&[libc::SYS_rt_sigaction], || Signal::install(number)), "sigaction");
    let (tally, _registration) = counting(Signal::install(number).unwrap(), MILLISECOND).unwrap();
    tally.await_more(1);
}

#[test]
#[cfg_attr(target_arch = "aarch64", ignore = "needs seccomp, which emulation lacks")]
fn failed_send_is_named_and_leaves_the_thread_reachable() {
    let (signal, worker) = (shared_signal(), Worker::spawn(|| thread::sleep(MILLISECOND)));
    let suspend = || worker.thread.suspend(signal, patiently()).map(drop);
    assert_names(denying(&[libc::SYS_rt_tgsigqueueinfo], suspend), "rt_tgsigqueueinfo");
    suspend().unwrap();
}
