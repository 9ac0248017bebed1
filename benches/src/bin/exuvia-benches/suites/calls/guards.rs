//! Ways to keep a function alive for the length of a call. It is the twin of `peers/guards.c`.
//!
//! Each loads a pointer to a function that returns at once, and calls it.

use std::hint::black_box;
use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use anyhow::Result;
use codecache::{CodeCache, Config, Entry};
use corosensei::Coroutine;
use crossbeam_epoch::Atomic;
use exuvia_benches::{install, returning_code};

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Guard {
    /// `Entry::invoke`
    Invoke,
    /// A pin of crossbeam-epoch
    Epoch,
    /// An atomic count, which all threads share
    Count,
    /// Entering and leaving `blocking`
    Blocking,
    /// A safepoint, with no call
    Safepoint,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Place {
    Thread,
    TwoThreads,
    /// One that no cache knows of
    Fiber,
}

type Function = extern "C" fn();

extern "C" fn returns() {}

struct Subjects {
    cache: CodeCache,
    entry: Entry<Function>,
    shared: Atomic<Function>,
    counted: (AtomicUsize, Function),
}

impl Guard {
    /// Prints the slowest thread's time for a step.
    pub(super) fn run(self, place: Place, times: u64) -> Result<()> {
        let cache = CodeCache::new(Config::default())?;
        let entry = cache.entry();
        install(&cache, &entry, &returning_code(4))?;
        let (shared, counted) = (Atomic::new(returns as Function), (0.into(), returns as Function));
        // A fiber borrows nothing.
        let subjects: &Subjects = Box::leak(Box::new(Subjects { cache, entry, shared, counted }));
        let count = if place == Place::TwoThreads { 2 } else { 1 };
        let start_together: &Barrier = Box::leak(Box::new(Barrier::new(count)));

        let time = move || -> Result<(Duration, u64)> {
            // The first step, in which a thread makes itself known, is not timed.
            self.repeat(subjects, 1)?;
            start_together.wait();
            let began = Instant::now();
            let done = self.repeat(subjects, times)?;
            Ok((began.elapsed(), done))
        };
        let in_place = move || match place {
            Place::Fiber => Coroutine::<(), (), _>::new(move |_, ()| time())
                .resume(())
                .as_return()
                .expect("it does not suspend"),
            _ => time(),
        };
        let (mut slowest, mut all_done) = (Duration::ZERO, 0);
        for thread in Vec::from_iter((0..count).map(|_| std::thread::spawn(in_place))) {
            let (elapsed, done) = thread.join().expect("the loop does not panic")?;
            (slowest, all_done) = (slowest.max(elapsed), all_done + done);
        }
        println!("step_ns {}\n{all_done}", slowest.as_nanos() as f64 / times as f64);
        Ok(())
    }

    /// Gives how many of the steps did their work.
    fn repeat(self, subjects: &Subjects, times: u64) -> Result<u64> {
        let Subjects { cache, entry, shared, counted: (count, function) } = black_box(subjects);
        Ok(match self {
            Self::Invoke => steps(times, || entry.invoke(())),
            Self::Epoch => steps(times, || {
                let guard = crossbeam_epoch::pin();
                // SAFETY: it is never destroyed.
                unsafe { shared.load(Acquire, &guard).as_ref() }.map(|function| function())
            }),
            Self::Count => steps(times, || {
                count.fetch_add(1, Acquire);
                function();
                count.fetch_sub(1, Release);
                Some(())
            }),
            Self::Blocking => cache.attach(|carrier| {
                steps(times, || {
                    carrier.blocking(|| function());
                    Some(())
                })
            })?,
            Self::Safepoint => cache.attach(|carrier| {
                steps(times, || {
                    carrier.safepoint();
                    Some(())
                })
            })?,
        })
    }
}

#[inline(never)]
fn steps(times: u64, step: impl Fn() -> Option<()>) -> u64 {
    (0..times).filter_map(|_| step()).count() as u64
}
