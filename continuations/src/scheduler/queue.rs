//! The runnable tasks of one carrier.
//!
//! Within a time slice the newest task runs first. That walks a tree of tasks depth first, so few
//! are alive at once, and a woken task finds its data in the cache. Left alone it would starve
//! whatever was queued before a busy pair, so when the slice ends the LIFO queue is emptied into the
//! FIFO queue. A task therefore waits at most one slice for each task ahead of it there, and one more.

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
/// A carrier that has ignored this many ends of a slice is asleep, blocked, stuck in a task, or has no processor.
const STALLED_AFTER: u32 = 2;

/// What other threads can see of a carrier. The counters are hints and statistics, and order nothing.
pub(super) struct Remote {
    lifo: Stealer<TaskRef>,
    fifo: Stealer<TaskRef>,
    pub(super) carrier: OnceLock<CarrierHandle>,
    pub(super) counters: CachePadded<Counters>,
}

#[derive(Default)]
pub(super) struct Counters {
    /// Ticks since the carrier last began a slice.
    overdue: AtomicU32,
    /// Ticks that are not to end this slice.
    extension: AtomicU32,
    pub(super) switches: AtomicU64,
    pub(super) spawned: AtomicU64,
    pub(super) copies: AtomicU64,
    pub(super) home_waits: AtomicU64,
}

/// Adds one to a count that has one writer, and so needs no atomic read-modify-write.
#[inline]
pub(super) fn increment(count: &AtomicU64) {
    count.store(count.load(Relaxed) + 1, Relaxed);
}

impl Remote {
    pub(super) fn queued(&self) -> usize {
        self.lifo.len() + self.fifo.len()
    }

    pub(super) fn tick(&self) {
        if self
            .counters
            .extension
            .try_update(Relaxed, Relaxed, |ticks| ticks.checked_sub(1))
            .is_err()
        {
            self.expire_slice();
        }
    }

    pub(super) fn expire_slice(&self) {
        // A store lost to the carrier's reset costs it one short slice.
        let overdue = &self.counters.overdue;
        overdue.store(overdue.load(Relaxed).saturating_add(1), Relaxed);
        self.request_yield();
    }

    pub(super) fn request_yield(&self) {
        if let Some(carrier) = self.carrier.get() {
            carrier.request_yield();
        }
    }

    #[inline]
    pub(super) fn is_slice_over(&self) -> bool {
        self.counters.overdue.load(Relaxed) != 0
    }

    /// It lasts until the tick after `extension` more.
    pub(super) fn begin_slice(&self, extension: u32) {
        self.counters.extension.store(extension, Relaxed);
        self.counters.overdue.store(0, Relaxed);
    }

    pub(super) fn is_stalled(&self) -> bool {
        self.counters.overdue.load(Relaxed) >= STALLED_AFTER
    }

    /// A lone task was most likely woken by one that is about to park. Stealing it would drag the
    /// pair from core to core, so it is left to a carrier that keeps switching.
    fn is_worth_stealing_from(&self) -> bool {
        match self.queued() {
            0 => false,
            1 => {
                let (switches, began) = (self.counters.switches.load(Relaxed), Instant::now());
                while began.elapsed() < GRACE {
                    hint::spin_loop();
                }
                self.counters.switches.load(Relaxed) == switches
            }
            _ => true,
        }
    }
}

/// The owner's end of a [`Remote`].
pub(super) struct RunQueue {
    lifo: Deque<TaskRef>,
    fifo: Deque<TaskRef>,
}

impl RunQueue {
    pub(super) fn new() -> (Self, Remote) {
        let queue = Self { lifo: Deque::new_lifo(), fifo: Deque::new_fifo() };
        let remote = Remote {
            lifo: queue.lifo.stealer(),
            fifo: queue.fifo.stealer(),
            carrier: OnceLock::new(),
            counters: CachePadded::default(),
        };
        (queue, remote)
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.lifo.is_empty() && self.fifo.is_empty()
    }

    #[inline]
    pub(super) fn push_next(&self, task: TaskRef) {
        self.lifo.push(task);
    }

    /// Queues a task that has given way, behind everything that is runnable now.
    pub(super) fn push_last(&self, task: TaskRef, injector: &Injector<TaskRef>) {
        self.drain_injector(injector);
        self.fifo.push(task);
    }

    #[inline]
    pub(super) fn pop(&self) -> Option<TaskRef> {
        self.lifo.pop().or_else(|| self.fifo.pop())
    }

    /// Puts in the FIFO queue each task that would otherwise wait until this carrier is idle:
    /// its newest, those from outside, and those of carriers that are stuck.
    pub(super) fn end_slice<'a>(
        &self,
        injector: &Injector<TaskRef>,
        others: impl Iterator<Item = &'a Remote>,
    ) {
        let newest_first: Vec<TaskRef> = iter::from_fn(|| self.lifo.pop()).collect();
        newest_first.into_iter().rev().for_each(|task| self.fifo.push(task));
        self.drain_injector(injector);
        for remote in others.filter(|remote| remote.is_stalled()) {
            for queue in [&remote.fifo, &remote.lifo] {
                self.take_up_to(queue.len(), |fifo| queue.steal_batch(fifo));
            }
        }
    }

    /// Takes a batch of tasks from outside, and gives the first.
    pub(super) fn take_injected(&self, injector: &Injector<TaskRef>) -> Option<TaskRef> {
        retry(|| injector.steal_batch_and_pop(&self.fifo))
    }

    /// Takes some of the oldest tasks of another carrier, and gives one.
    pub(super) fn steal(&self, victim: &Remote) -> Option<TaskRef> {
        if !victim.is_worth_stealing_from() {
            return None;
        }
        retry(|| victim.fifo.steal_batch_and_pop(&self.fifo))
            .or_else(|| retry(|| victim.lifo.steal_batch_and_pop(&self.fifo)))
    }

    fn drain_injector(&self, injector: &Injector<TaskRef>) {
        if !injector.is_empty() {
            self.take_up_to(injector.len(), |fifo| injector.steal_batch(fifo));
        }
    }

    /// The bound keeps a busy producer from holding this carrier here.
    fn take_up_to(&self, count: usize, steal_batch: impl Fn(&Deque<TaskRef>) -> Steal<()>) {
        let mut taken = 0;
        while taken < count {
            let before = self.fifo.len();
            if retry(|| steal_batch(&self.fifo)).is_none() {
                break;
            }
            taken += self.fifo.len().saturating_sub(before).max(1);
        }
    }
}

/// Repeats a steal until it has succeeded or found nothing.
fn retry<T>(steal: impl Fn() -> Steal<T>) -> Option<T> {
    iter::repeat_with(steal).find(|outcome| !outcome.is_retry())?.success()
}
