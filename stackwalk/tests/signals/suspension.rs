use std::hint::black_box;
use std::sync::Barrier;

use stackwalk::signal::Error;

use super::*;

fn stepping() -> (Worker, Tally) {
    let steps = Tally::default();
    let shared = steps.clone();
    (Worker::spawn(move || _ = shared.0.fetch_add(1, SeqCst)), steps)
}

#[test]
fn thread_stays_stopped_until_the_last_suspension_ends() {
    let (worker, steps) = stepping();
    let outer = worker.thread.suspend(shared_signal(), patiently()).unwrap();
    let stopped_at = (steps.get(), outer.context().pc());
    let inner = worker.thread.suspend(shared_signal(), patiently()).unwrap();
    drop(outer);
    thread::sleep(20 * MILLISECOND);
    let later = (steps.get(), inner.context().pc());
    drop(inner);
    assert_eq!(later, stopped_at);
    steps.await_more(1);
}

#[test]
fn one_caller_can_hold_several_threads() {
    let workers = [stepping(), stepping(), stepping()];
    let steps = || workers.each_ref().map(|(_, steps)| steps.get());
    let held = workers.each_ref().map(|(it, _)| it.thread.suspend(shared_signal(), patiently()));
    let before = steps();
    thread::sleep(10 * MILLISECOND);
    let (after, all_stopped) = (steps(), held.iter().all(Result::is_ok));
    drop(held);
    assert!(all_stopped);
    assert_eq!(after, before);
}

#[test]
fn threads_that_suspend_each_other_do_not_deadlock() {
    let (both_done, peers) = (Barrier::new(2), [const { std::sync::OnceLock::new() }; 2]);
    thread::scope(|scope| {
        for me in 0..2 {
            let (both_done, peers) = (&both_done, &peers);
            scope.spawn(move || {
                peers[me].set(Thread::current().unwrap()).unwrap();
                let peer = peers[1 - me].wait();
                for _ in 0..1000 {
                    drop(peer.suspend(shared_signal(), patiently()).unwrap());
                    black_box(vec![0u8; 4096]);
                }
                both_done.wait();
            });
        }
    });
}

#[cfg(unix)]
#[test]
fn blocked_signal_ends_at_the_deadline_and_stops_nobody_later() {
    let signal = unshared_signal();
    let unblock = Arc::new(AtomicBool::new(false));
    let shared = unblock.clone();
    let worker = Worker::spawn(move || {
        mask(if shared.load(SeqCst) { libc::SIG_UNBLOCK } else { libc::SIG_BLOCK }, signal);
        thread::sleep(MILLISECOND);
    });
    // Another test may have the turn to suspend, and then no signal is sent.
    while {
        let outcome = worker.thread.suspend(signal, Instant::now() + 20 * MILLISECOND).map(drop);
        assert!(matches!(outcome, Err(Error::Unanswered)), "{outcome:?}");
        !has_pending(&worker.thread)
    } {}
    unblock.store(true, SeqCst);
    spin_until(|| signal.counters().dropped > 0);
    assert_eq!(signal.counters().own, 0);
}

#[cfg(unix)]
fn has_pending(thread: &Thread) -> bool {
    let status = std::fs::read_to_string(format!("/proc/self/task/{}/status", thread.id()));
    !status.unwrap().contains("SigPnd:\t0000000000000000")
}

#[test]
fn exited_thread_and_own_thread_are_refused() {
    let exited = thread::spawn(Thread::current).join().unwrap().unwrap();
    assert!(matches!(exited.suspend(shared_signal(), patiently()), Err(Error::Exited)));
    let own = Thread::current().unwrap();
    assert!(matches!(own.suspend(shared_signal(), patiently()), Err(Error::OwnThread)));
}

#[test]
fn suspension_that_races_with_exit_ends() {
    for _ in 0..200 {
        let (sender, receiver) = mpsc::channel();
        let exiting = thread::spawn(move || sender.send(Thread::current().unwrap()).unwrap());
        let thread = receiver.recv().unwrap();
        let error = loop {
            match thread.suspend(shared_signal(), patiently()).map(drop) {
                Ok(()) => thread::sleep(Duration::from_micros(20)),
                Err(error) => break error,
            }
        };
        assert!(matches!(error, Error::Exited), "{error}");
        exiting.join().unwrap();
    }
}
