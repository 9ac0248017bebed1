//! The runnable tasks of one carrier.
//!
//! Within a time slice the newest task runs first. That walks a tree of tasks depth first, so few
//! are alive at once, and a woken task finds its data in the cache. Left alone it would starve
//! whatever lies beneath a busy pair, so when the slice ends every *fresh* task joins the back of
//! the *line*, which is served oldest first. A task therefore waits at most one slice for each task
//! ahead of it in the line, and one more.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};
use std::{hint, iter};

use crossbeam_deque::{Injector, Steal, Stealer, Worker as Deque};
use crossbeam_utils::CachePadded;
use stackwalk::CarrierHandle;

use super::task::TaskRef;

/// How long a carrier may go without switching tasks before its only queued task is stolen.
const GRACE: Duration = Duration::from_micros(3);
/// A carrier that has ignored this many ends of a slice is stuck in a task, or has no processor.
const STALLED_AFTER: u32 = 2;

/// What other threads can see of a carrier. The counters are hints and statistics, and order nothing.
pub(super) struct Lane {
    fresh: Stealer<TaskRef>,
    line: Stealer<TaskRef>,
    pub(super) carrier: OnceLock<CarrierHandle>,
    pub(super) counters: CachePadded<Counters>,
}

#[derive(Default)]
pub(super) struct Counters {
    /// Ticks since the carrier last began a slice.
    overdue: AtomicU32,
    switches: Tally,
    pub(super) spawned: Tally,
}

/// A count with one writer, which needs no atomic read-modify-write.
#[derive(Default)]
pub(super) struct Tally(AtomicU64);

impl Tally {
    #[inline]
    pub(super) fn increment(&self) {
        self.0.store(self.get() + 1, Relaxed);
    }

    #[inline]
    pub(super) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

impl Lane {
    pub(super) fn queued(&self) -> usize {
        self.fresh.len() + self.line.len()
    }

    pub(super) fn expire_slice(&self) {
        // A store lost to the carrier's reset costs it one short slice.
        let overdue = &self.counters.overdue;
        overdue.store(overdue.load(Relaxed).saturating_add(1), Relaxed);
        if let Some(carrier) = self.carrier.get() {
            carrier.request_yield();
        }
    }

    #[inline]
    pub(super) fn is_slice_over(&self) -> bool {
        self.counters.overdue.load(Relaxed) != 0
    }

    pub(super) fn begin_slice(&self) {
        self.counters.overdue.store(0, Relaxed);
    }

    #[inline]
    pub(super) fn note_switch(&self) {
        self.counters.switches.increment();
    }

    fn is_stalled(&self) -> bool {
        self.counters.overdue.load(Relaxed) >= STALLED_AFTER
    }

    /// A lone task was most likely woken by one that is about to park. Stealing it would drag the
    /// pair from core to core, so it is left to a carrier that keeps switching.
    fn is_worth_robbing(&self) -> bool {
        match self.queued() {
            0 => false,
            1 => {
                let (switches, began) = (self.counters.switches.get(), Instant::now());
                while began.elapsed() < GRACE {
                    hint::spin_loop();
                }
                self.counters.switches.get() == switches
            }
            _ => true,
        }
    }
}

/// The owner's end of a [`Lane`].
pub(super) struct RunQueue {
    fresh: Deque<TaskRef>,
    line: Deque<TaskRef>,
}

impl RunQueue {
    pub(super) fn new() -> (Self, Lane) {
        let queue = Self { fresh: Deque::new_lifo(), line: Deque::new_fifo() };
        let lane = Lane {
            fresh: queue.fresh.stealer(),
            line: queue.line.stealer(),
            carrier: OnceLock::new(),
            counters: CachePadded::default(),
        };
        (queue, lane)
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.fresh.is_empty() && self.line.is_empty()
    }

    #[inline]
    pub(super) fn push_fresh(&self, task: TaskRef) {
        self.fresh.push(task);
    }

    /// Queues a task that has given way, behind everything that is runnable now.
    pub(super) fn push_last(&self, task: TaskRef, injector: &Injector<TaskRef>) {
        self.admit(injector);
        self.line.push(task);
    }

    #[inline]
    pub(super) fn pop(&self) -> Option<TaskRef> {
        self.fresh.pop().or_else(|| self.line.pop())
    }

    /// Lines up every task that would otherwise depend on this carrier running out of work: its
    /// fresh ones, those from outside, and those of carriers that are stuck.
    pub(super) fn end_slice<'a>(
        &self,
        injector: &Injector<TaskRef>,
        others: impl Iterator<Item = &'a Lane>,
    ) {
        let newest_first: Vec<TaskRef> = iter::from_fn(|| self.fresh.pop()).collect();
        newest_first.into_iter().rev().for_each(|task| self.line.push(task));
        self.admit(injector);
        for lane in others.filter(|lane| lane.is_stalled()) {
            for queue in [&lane.line, &lane.fresh] {
                self.take_up_to(queue.len(), |line| queue.steal_batch(line));
            }
        }
    }

    /// Takes a batch of tasks from outside, and gives the first.
    pub(super) fn take_injected(&self, injector: &Injector<TaskRef>) -> Option<TaskRef> {
        settle(|| injector.steal_batch_and_pop(&self.line))
    }

    /// Takes some of the oldest tasks of another carrier, and gives one.
    pub(super) fn steal(&self, victim: &Lane) -> Option<TaskRef> {
        if !victim.is_worth_robbing() {
            return None;
        }
        settle(|| victim.line.steal_batch_and_pop(&self.line))
            .or_else(|| settle(|| victim.fresh.steal_batch_and_pop(&self.line)))
    }

    fn admit(&self, injector: &Injector<TaskRef>) {
        if !injector.is_empty() {
            self.take_up_to(injector.len(), |line| injector.steal_batch(line));
        }
    }

    /// The bound keeps a busy producer from holding this carrier here.
    fn take_up_to(&self, count: usize, steal_batch: impl Fn(&Deque<TaskRef>) -> Steal<()>) {
        let mut taken = 0;
        while taken < count {
            let before = self.line.len();
            if settle(|| steal_batch(&self.line)).is_none() {
                break;
            }
            taken += self.line.len().saturating_sub(before).max(1);
        }
    }
}

/// Repeats a steal until it has succeeded or found nothing.
fn settle<T>(steal: impl Fn() -> Steal<T>) -> Option<T> {
    iter::repeat_with(steal).find(|outcome| !outcome.is_retry())?.success()
}
