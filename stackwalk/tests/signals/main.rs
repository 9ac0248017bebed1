//! The signal layer, on real threads and real signals.
//!
//! Handlers and counters are process-wide, so a test that looks at them has a signal to itself.

#![cfg_attr(windows, allow(dead_code, unused_imports))]
#![cfg(not(loom))]

mod backtrace;
mod capture;
#[cfg(unix)]
mod failures;
#[cfg(unix)]
mod foreign;
mod frames;
mod interrupter;
#[cfg(unix)]
mod lives;
#[cfg(unix)]
mod sampler;
mod stress;
mod suspension;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use stackwalk::signal::{Interrupt, Signal, Thread};
use testkit::Green;

const MILLISECOND: Duration = Duration::from_millis(1);

/// A signal number that no other test has been given.
fn unshared_number() -> i32 {
    static TAKEN: AtomicUsize = AtomicUsize::new(0);
    #[cfg(unix)]
    let first = libc::SIGRTMIN();
    #[cfg(windows)]
    let first = 32;
    first + TAKEN.fetch_add(1, Relaxed) as i32
}

fn unshared_signal() -> Signal {
    Signal::install(unshared_number()).unwrap()
}

fn shared_signal() -> Signal {
    Signal::for_interrupts().unwrap()
}

/// A deadline that only a hang misses.
fn patiently() -> Instant {
    Instant::now() + Duration::from_secs(120)
}

/// Burns CPU time until `condition` holds.
#[track_caller]
fn spin_until(mut condition: impl FnMut() -> bool) {
    let deadline = patiently();
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never came true");
    }
}

/// Blocks or unblocks a signal on this thread. Unblocking delivers it before this returns.
#[cfg(unix)]
fn mask(how: i32, signal: Signal) {
    // SAFETY: the set is initialised before it is used.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, signal.number());
        assert_eq!(libc::pthread_sigmask(how, &set, std::ptr::null_mut()), 0);
    }
}

#[cfg(unix)]
fn is_pending(signal: Signal) -> bool {
    // SAFETY: `sigpending` fills the set in.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigpending(&mut set);
        libc::sigismember(&set, signal.number()) == 1
    }
}

/// How many POSIX timers the kernel has aimed at thread `id`.
#[cfg(unix)]
fn timers_of(id: i32) -> usize {
    let timers = std::fs::read_to_string("/proc/self/timers").unwrap();
    timers.lines().filter(|line| line.ends_with(&format!("/tid.{id}"))).count()
}

/// Counts the periods that its callbacks are told of.
#[derive(Clone, Default)]
struct Tally(Arc<AtomicU64>);

impl Tally {
    /// Keeps the callback contract: it only adds to an atomic.
    fn callback(&self) -> impl FnMut(&Interrupt<'_>) + 'static {
        let tally = self.clone();
        move |interrupt| _ = tally.0.fetch_add(interrupt.periods, SeqCst)
    }

    fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }

    #[track_caller]
    fn await_more(&self, periods: u64) {
        let goal = self.get() + periods;
        spin_until(|| self.get() >= goal);
    }

    fn has_callbacks(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

/// A thread that repeats a step until it is dropped.
struct Worker {
    thread: Thread,
    stop: Arc<AtomicBool>,
    join: Option<JoinHandle<()>>,
}

impl Worker {
    fn spawn(mut step: impl FnMut() + Send + 'static) -> Worker {
        let (stop, (sender, receiver)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
        let stopped = stop.clone();
        let join = thread::spawn(move || {
            step();
            sender.send(Thread::current().unwrap()).unwrap();
            while !stopped.load(Relaxed) {
                step();
            }
        });
        Worker { thread: receiver.recv().unwrap(), stop, join: Some(join) }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        self.join.take().unwrap().join().unwrap();
    }
}
