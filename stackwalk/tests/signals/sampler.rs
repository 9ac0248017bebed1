use std::cell::RefCell;

use stackwalk::signal::{Error, Registration, Sampler};

use super::*;

pub(super) fn counting(signal: Signal, period: Duration) -> Result<(Tally, Registration), Error> {
    let tally = Tally::default();
    // SAFETY: a tally keeps the contract.
    let registration = unsafe { Sampler::new(signal, period)?.register(tally.callback()) }?;
    Ok((tally, registration))
}

fn cpu_time() -> Duration {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is a valid place for the result.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut now) };
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

#[test]
fn periods_follow_the_threads_own_cpu_time() {
    let _busy_neighbour = Worker::spawn(std::hint::spin_loop);
    let start = cpu_time();
    let (tally, _registration) = counting(shared_signal(), MILLISECOND).unwrap();
    thread::sleep(100 * MILLISECOND);
    tally.await_more(20);
    let periods = tally.get() as u32;
    assert!(periods * MILLISECOND <= cpu_time() - start, "{periods} periods is too many");
}

#[test]
fn late_sample_stands_for_all_the_periods_it_missed() {
    let signal = unshared_signal();
    mask(libc::SIG_BLOCK, signal);
    let (tally, _registration) = counting(signal, MILLISECOND).unwrap();
    let start = cpu_time();
    spin_until(|| cpu_time() - start > 50 * MILLISECOND && is_pending(signal));
    mask(libc::SIG_UNBLOCK, signal);
    assert!(tally.get() >= 49, "only {} periods", tally.get());
    assert!(signal.counters().own < tally.get());
}

#[test]
fn samples_of_a_disabled_callback_are_counted_as_dropped() {
    let signal = unshared_signal();
    let (tally, registration) = counting(signal, MILLISECOND).unwrap();
    let _disabled = registration.disable();
    let (periods, before) = (tally.get(), signal.counters());
    spin_until(|| signal.counters().dropped >= before.dropped + 3);
    assert_eq!((tally.get(), signal.counters().own), (periods, before.own));
}

#[test]
fn unregistering_deletes_the_timer() {
    let id = Thread::current().unwrap().id();
    let (_, registration) = counting(shared_signal(), MILLISECOND).unwrap();
    assert_eq!(timers_of(id), 1);
    drop(registration);
    assert_eq!(timers_of(id), 0);
}

#[test]
fn exit_deletes_a_timer_that_was_never_unregistered() {
    let exited = thread::spawn(|| {
        std::mem::forget(counting(shared_signal(), MILLISECOND).unwrap());
        Thread::current().unwrap().id()
    });
    assert_eq!(timers_of(exited.join().unwrap()), 0);
}

#[test]
fn registering_during_exit_leaks_no_timer() {
    struct Last(mpsc::Sender<(i32, bool)>);
    impl Drop for Last {
        fn drop(&mut self) {
            let outcome = counting(shared_signal(), MILLISECOND).map(std::mem::forget);
            // SAFETY: `gettid` has no preconditions.
            let id = unsafe { libc::gettid() };
            self.0.send((id, matches!(outcome, Err(Error::Exited)))).unwrap();
        }
    }
    thread_local!(static LAST: RefCell<Option<Last>> = const { RefCell::new(None) });

    // Destructors run youngest first, so ours has run before `Last` only if it was set up after.
    for ours_has_run in [false, true] {
        let (sender, receiver) = mpsc::channel();
        let exiting = thread::spawn(move || {
            LAST.set(Some(Last(sender)));
            if ours_has_run {
                drop(counting(shared_signal(), MILLISECOND).unwrap());
            }
        });
        exiting.join().unwrap();
        let (id, refused) = receiver.recv().unwrap();
        assert_eq!((refused, timers_of(id)), (ours_has_run, 0));
    }
}
