//! Who is asleep: idle carriers, and native threads that wait on a channel or in a sleep.
//!
//! One lock covers both, so whoever falls asleep last can tell that nothing is left to wake anyone.
//!
//! A carrier is running tasks, *searching* for some, or asleep. Nobody is woken while somebody
//! searches, which makes a burst of new tasks cost one wake-up at a time and not one each.

mod latch;

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicUsize, fence};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use stackwalk::sync::plain::{Condvar, Mutex, MutexGuard, wait_for};
use stackwalk::{Carrier, CarrierId};

pub(super) use self::latch::Latch;
use self::latch::Sleeping;
use super::{Shared, TaskState, WaitError};

#[derive(Default)]
struct Sleepers {
    /// The most recent last: it is woken first, while its cache is warm.
    carriers: Vec<usize>,
    /// The native threads inside [`Handle::enter`](super::Handle::enter), with the depth of those calls.
    entered: HashMap<ThreadId, usize>,
    /// How many of those threads wait on a channel.
    entered_waiting: usize,
    /// The latches of all the threads that do.
    latches: HashSet<Sleeping>,
    deadlocks: u64,
    /// The carriers whose very thread waits, on a channel or in a sleep.
    waits: HashMap<CarrierId, TaskState>,
}

type Guard<'a> = MutexGuard<'a, Sleepers>;

/// Sleeps once on `condvar`, with the caller, if it is a carrier, listed as being in `state`.
fn wait_listed<'a>(
    mut sleepers: Guard<'a>,
    state: TaskState,
    condvar: &Condvar,
    time: Duration,
) -> Guard<'a> {
    let carrier = Carrier::current().map(Carrier::id);
    sleepers.waits.extend(carrier.map(|carrier| (carrier, state)));
    sleepers = wait_for(condvar, sleepers, time);
    carrier.map(|carrier| sleepers.waits.remove(&carrier));
    sleepers
}

/// How long it is until `deadline`, unless that has come.
fn time_until(deadline: Instant) -> Option<Duration> {
    deadline.checked_duration_since(Instant::now())
}

pub(super) struct Idle {
    sleepers: CachePadded<Mutex<Sleepers>>,
    /// The length of `Sleepers::carriers`, for those who do not hold the lock.
    asleep: AtomicUsize,
    searching: AtomicUsize,
    carrier_wakes: Box<[Condvar]>,
    stop_wake: Condvar,
}

/// Why a carrier's sleep ended. Either way it counts as searching again.
#[derive(PartialEq, Eq)]
pub(super) enum Wakeup {
    Woken,
    TimedOut,
}

impl Idle {
    pub(super) fn new(carriers: usize) -> Self {
        Self {
            sleepers: CachePadded::default(),
            asleep: AtomicUsize::new(0),
            searching: AtomicUsize::new(0),
            carrier_wakes: (0..carriers).map(|_| Condvar::new()).collect(),
            stop_wake: Condvar::new(),
        }
    }

    pub(super) fn all_asleep(&self) -> bool {
        self.asleep.load(SeqCst) == self.carrier_wakes.len()
    }

    /// Gives the number of other carriers that are searching.
    pub(super) fn begin_search(&self) -> usize {
        self.searching.fetch_add(1, SeqCst)
    }

    /// The searcher has found a task. Whatever else was queued meanwhile woke nobody, so the last
    /// searcher passes the duty on.
    pub(super) fn end_search(&self, shared: &Shared) {
        if self.searching.fetch_sub(1, SeqCst) == 1 && self.should_wake_carrier() {
            // Pairs with the fence in `wake_one`.
            fence(SeqCst);
            if shared.has_queued_tasks() {
                self.wake_carrier();
            }
        }
    }

    /// Makes sure that some carrier will look at what the caller has just queued.
    pub(super) fn wake_one(&self) {
        // Pairs with the fences in `sleep` and `end_search`: either we see that the searcher has
        // given up, or it sees the task.
        fence(SeqCst);
        self.offer_work();
    }

    /// As [`wake_one`](Self::wake_one), but it may miss a carrier that is just falling asleep. That
    /// suits a task in the queue of a carrier that is awake: the next tick makes up for it.
    #[inline]
    pub(super) fn offer_work(&self) {
        if self.should_wake_carrier() {
            self.wake_carrier();
        }
    }

    #[inline]
    fn should_wake_carrier(&self) -> bool {
        self.searching.load(SeqCst) == 0 && self.asleep.load(SeqCst) > 0
    }

    #[cold]
    fn wake_carrier(&self) {
        let mut sleepers = self.sleepers.lock();
        if self.searching.load(SeqCst) == 0
            && let Some(index) = sleepers.carriers.pop()
        {
            self.note_awake();
            drop(sleepers);
            self.carrier_wakes[index].notify_all();
        }
    }

    fn note_awake(&self) {
        self.searching.fetch_add(1, SeqCst);
        self.asleep.fetch_sub(1, SeqCst);
    }

    /// Puts a searching carrier, whose own queues are empty, to sleep.
    pub(super) fn sleep(&self, shared: &Shared, index: usize, until: Option<Instant>) -> Wakeup {
        let mut sleepers = self.sleepers.lock();
        sleepers.carriers.push(index);
        self.asleep.fetch_add(1, SeqCst);
        self.searching.fetch_sub(1, SeqCst);
        // Pairs with the fence in `wake_one`.
        fence(SeqCst);
        let mut wakeup = Wakeup::Woken;
        if shared.injector.is_empty() {
            self.report_deadlock(&mut sleepers, shared);
            while sleepers.carriers.contains(&index) && !shared.is_stopped() {
                let Some(time) = until.map_or(Some(Duration::MAX), time_until) else {
                    wakeup = Wakeup::TimedOut;
                    break;
                };
                sleepers = wait_for(&self.carrier_wakes[index], sleepers, time);
            }
        }
        let Some(place) = sleepers.carriers.iter().position(|&other| other == index) else {
            return Wakeup::Woken;
        };
        sleepers.carriers.remove(place);
        self.note_awake();
        wakeup
    }

    /// Wakes everyone, once the scheduler is marked as stopped.
    pub(super) fn wake_all(&self) {
        let sleepers = self.sleepers.lock();
        self.carrier_wakes.iter().chain([&self.stop_wake]).for_each(Condvar::notify_all);
        sleepers.wake_latches();
    }

    fn report_deadlock(&self, sleepers: &mut Sleepers, shared: &Shared) {
        // Timers before the injector, since that is the way a task moves.
        if sleepers.entered_waiting > 0
            && sleepers.entered_waiting == sleepers.entered.len()
            && self.all_asleep()
            && !shared.clock.has_timers()
            && shared.injector.is_empty()
        {
            sleepers.deadlocks += 1;
            sleepers.wake_latches();
        }
    }

    pub(super) fn enter(&self) {
        *self.sleepers.lock().entered.entry(thread::current().id()).or_default() += 1;
    }

    pub(super) fn leave(&self, shared: &Shared) {
        let mut sleepers = self.sleepers.lock();
        let this_thread = thread::current().id();
        if let Some(depth @ 2..) = sleepers.entered.remove(&this_thread) {
            sleepers.entered.insert(this_thread, depth - 1);
        }
        self.report_deadlock(&mut sleepers, shared);
    }

    pub(super) fn carrier_wait(&self, carrier: CarrierId) -> Option<TaskState> {
        self.sleepers.lock().waits.get(&carrier).copied()
    }

    /// Blocks the thread until `deadline`, or until the scheduler stops.
    pub(super) fn block_until(&self, shared: &Shared, deadline: Instant) -> Result<(), WaitError> {
        let mut sleepers = self.sleepers.lock();
        while !shared.is_stopped() {
            let Some(time) = time_until(deadline) else { return Ok(()) };
            sleepers = wait_listed(sleepers, TaskState::Sleeping, &self.stop_wake, time);
        }
        Err(WaitError::Stopped)
    }
}
