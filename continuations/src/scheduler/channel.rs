//! Channels between tasks, the continuations they resume, and native threads.

use std::collections::VecDeque;
use std::fmt;
use std::marker::PhantomData;

use stackwalk::sync::plain::{Mutex, MutexGuard};

use super::backoff::{self, Naps};
use super::task::Status;
use super::waiter::{Link, NativeWaiter, WaitQueue, Word};
use super::{Handle, TaskState, Worker};
use crate::stack::{ControlBlock, Switch};

/// The most buffer space, in values, that a closed channel keeps for its next use.
const KEPT_BUFFER: usize = 16;

/// Why a send, a receive or a sleep gave up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum WaitError {
    /// The channel is not open under the tag that was given.
    #[error("the channel is closed")]
    Closed,
    /// Nothing is left that could end the wait. Only threads inside [`Handle::enter`] see this.
    #[error("deadlock: every task and thread waits on a channel")]
    Deadlock,
    /// The scheduler has stopped. A task that waits never sees this: it is not resumed.
    #[error("the scheduler has stopped")]
    Stopped,
}

/// Why a channel could not be closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CloseError {
    /// The channel is not open under the tag that was given.
    #[error("the channel is closed")]
    Closed,
    /// A task or thread is waiting on it.
    #[error("the channel has waiters")]
    HasWaiters,
}

/// A bounded queue of word-sized values, whose waiters are served in order.
///
/// A task that has to wait parks, together with the continuations that it is inside of. Any other
/// caller blocks its thread, and counts as blocked if that is a carrier. With a capacity of 64 or more,
/// such a thread first naps for about 20 µs, so that values reach it in batches.
///
/// A channel is open under a *tag*, which every operation checks under the channel's lock. So a
/// runtime can keep channels in a table, reuse them, and tag each use with its handle: a stale
/// handle then fails even if it races with the reuse.
///
/// Values are `Copy` and at most eight bytes long:
///
/// ```compile_fail
/// # use continuations::{Channel, Scheduler, SchedulerConfig};
/// # let scheduler = Scheduler::start(&stackwalk::Registry::new(), SchedulerConfig::default());
/// Channel::<[u64; 2]>::new(scheduler.unwrap().handle(), 0);
/// ```
pub struct Channel<T> {
    raw: RawChannel,
    values: PhantomData<fn(T) -> T>,
}

impl<T: Copy + Send> Channel<T> {
    /// A channel that is open under the tag 0 and holds up to `capacity` values. With a capacity of
    /// 0, each send waits for its receive.
    pub fn new(scheduler: &Handle, capacity: usize) -> Self {
        let channel = Self::closed(scheduler);
        channel.open(0, capacity);
        channel
    }

    /// A channel that has yet to be [opened](Self::open).
    pub fn closed(scheduler: &Handle) -> Self {
        const { assert!(size_of::<T>() <= size_of::<Word>(), "a value is at most eight bytes") };
        let raw = RawChannel { state: Mutex::default(), scheduler: scheduler.clone() };
        Self { raw, values: PhantomData }
    }

    /// Opens the channel under `tag`. Its buffer grows only as values arrive.
    ///
    /// # Panics
    /// If it is open already.
    pub fn open(&self, tag: u64, capacity: usize) {
        let Some(mut state) = self.raw.lock_unless_left_behind() else { return };
        assert!(state.tag.is_none(), "the channel is open already");
        state.tag = Some(tag);
        state.capacity = capacity;
        state.naps = Naps::default();
    }

    /// Closes the channel and forgets the values in it.
    pub fn close(&self, tag: u64) -> Result<(), CloseError> {
        let state = self.raw.lock_unless_left_behind();
        let mut state = state.filter(|state| state.tag == Some(tag)).ok_or(CloseError::Closed)?;
        if !state.senders.is_empty() || !state.receivers.is_empty() {
            return Err(CloseError::HasWaiters);
        }
        state.tag = None;
        state.buffer.clear();
        state.buffer.shrink_to(KEPT_BUFFER);
        Ok(())
    }

    /// [`send_tagged`](Self::send_tagged) with the tag 0.
    #[inline(always)]
    pub fn send(&self, value: T) -> Result<(), WaitError> {
        self.send_tagged(0, value)
    }

    /// [`recv_tagged`](Self::recv_tagged) with the tag 0.
    #[inline(always)]
    pub fn recv(&self) -> Result<T, WaitError> {
        self.recv_tagged(0)
    }

    /// Waits until a receiver or the buffer has taken `value`.
    #[inline(always)]
    pub fn send_tagged(&self, tag: u64, value: T) -> Result<(), WaitError> {
        let mut word = Word::uninit();
        // SAFETY: `closed` checked that a `T` fits.
        unsafe { word.as_mut_ptr().cast::<T>().write_unaligned(value) };
        self.raw.send(tag, word).complete(Word::uninit).map(drop)
    }

    /// Waits for the oldest value.
    #[inline(always)]
    pub fn recv_tagged(&self, tag: u64) -> Result<T, WaitError> {
        let word = self.raw.recv(tag).complete(handed_over)?;
        // SAFETY: every word in this channel was written by `send_tagged`.
        Ok(unsafe { word.as_ptr().cast::<T>().read_unaligned() })
    }
}

impl<T> fmt::Debug for Channel<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Channel").finish_non_exhaustive()
    }
}

#[derive(Default)]
struct Inner {
    tag: Option<u64>,
    capacity: usize,
    buffer: VecDeque<Word>,
    /// Empty unless the buffer is full.
    senders: WaitQueue,
    /// Empty unless the buffer is empty.
    receivers: WaitQueue,
    naps: Naps,
}

#[derive(Clone, Copy)]
enum Role {
    Sender(Word),
    Receiver,
}

impl Inner {
    fn queue(&mut self, role: Role) -> &mut WaitQueue {
        match role {
            Role::Sender(_) => &mut self.senders,
            Role::Receiver => &mut self.receivers,
        }
    }
}

/// An operation that is done but for the switch. The switch is left to the inlined caller, so that
/// the frames that did the work are not part of a parked stack. Nor is this: it fits two registers.
enum Progress {
    Done(Word),
    /// With the fiber that the caller is on.
    Queued(*const ControlBlock),
    // A field smaller than a word would make it go through memory.
    Closed,
    Deadlock,
    Stopped,
}

impl Progress {
    fn failed(error: WaitError) -> Self {
        match error {
            WaitError::Closed => Self::Closed,
            WaitError::Deadlock => Self::Deadlock,
            WaitError::Stopped => Self::Stopped,
        }
    }

    /// `after_waking` gives the result of an operation that had to wait.
    #[inline(always)]
    fn complete(self, after_waking: impl FnOnce() -> Word) -> Result<Word, WaitError> {
        match self {
            Self::Done(word) => Ok(word),
            Self::Closed => Err(WaitError::Closed),
            Self::Deadlock => Err(WaitError::Deadlock),
            Self::Stopped => Err(WaitError::Stopped),
            Self::Queued(control) => {
                // SAFETY: `wait` found this to be the running fiber, and nothing has switched since.
                unsafe { (*control).leave(Switch::Park) };
                Ok(after_waking())
            }
        }
    }
}

/// The value that a sender has left for the calling task.
#[inline(never)]
fn handed_over() -> Word {
    // SAFETY: this function is never inlined, and does not switch.
    let task = unsafe { Worker::current() }.and_then(Worker::task);
    task.expect("only a task is queued").waiter().value.get()
}

struct RawChannel {
    state: Mutex<Inner>,
    /// Also keeps the records of queued tasks mapped.
    scheduler: Handle,
}

impl RawChannel {
    #[inline(never)]
    fn send(&self, tag: u64, word: Word) -> Progress {
        // SAFETY: this function is never inlined, and does not switch.
        let worker = unsafe { self.scheduler.worker_inlined() };
        let mut state = match self.lock(tag, worker) {
            Ok(state) => state,
            Err(error) => return Progress::failed(error),
        };
        if let Some(receiver) = state.receivers.pop() {
            drop(state);
            receiver.value().set(word);
            receiver.wake(&self.scheduler.shared, worker);
        } else if state.buffer.len() < state.capacity {
            state.buffer.push_back(word);
        } else {
            return self.wait(state, tag, Role::Sender(word), worker);
        }
        Progress::Done(word)
    }

    #[inline(never)]
    fn recv(&self, tag: u64) -> Progress {
        // SAFETY: this function is never inlined, and does not switch.
        let worker = unsafe { self.scheduler.worker_inlined() };
        let mut state = match self.lock(tag, worker) {
            Ok(state) => state,
            Err(error) => return Progress::failed(error),
        };
        let buffered = state.buffer.pop_front();
        let Some(sender) = state.senders.pop() else {
            return match buffered {
                Some(word) => Progress::Done(word),
                None => self.wait(state, tag, Role::Receiver, worker),
            };
        };
        let offered = sender.value().get();
        if buffered.is_some() {
            state.buffer.push_back(offered);
        }
        drop(state);
        sender.wake(&self.scheduler.shared, worker);
        Progress::Done(buffered.unwrap_or(offered))
    }

    fn lock_unless_left_behind(&self) -> Option<MutexGuard<'_, Inner>> {
        (!self.scheduler.shared.is_left_behind()).then(|| self.state.lock())
    }

    #[inline(always)]
    fn lock(&self, tag: u64, worker: Option<&Worker>) -> Result<MutexGuard<'_, Inner>, WaitError> {
        if worker.and_then(Worker::task).is_none() && self.scheduler.is_stopped() {
            return Err(WaitError::Stopped);
        }
        Some(self.state.lock()).filter(|state| state.tag == Some(tag)).ok_or(WaitError::Closed)
    }

    #[inline(always)]
    fn wait(
        &self,
        mut state: MutexGuard<'_, Inner>,
        tag: u64,
        role: Role,
        worker: Option<&Worker>,
    ) -> Progress {
        let Some((worker, task)) = worker.and_then(|worker| Some((worker, worker.task()?))) else {
            return self.block(state, tag, role).map_or_else(Progress::failed, Progress::Done);
        };
        // Before the task is queued, since this panics in a blocked region.
        // SAFETY: the caller is a task, and `Handle::spawn` lets only fibers nest inside one.
        let control = unsafe { ControlBlock::innermost(worker.carrier) };
        match role {
            Role::Sender(word) => {
                task.waiter().value.set(word);
                task.set_waiting(Status::Sending, tag);
            }
            Role::Receiver => task.set_waiting(Status::Receiving, tag),
        }
        // SAFETY: a running task is in no queue, and its record lasts as long as `self.scheduler`.
        unsafe { state.queue(role).push(Link::to_task(task)) };
        drop(state);
        Progress::Queued(control)
    }

    #[cold]
    fn block(
        &self,
        mut state: MutexGuard<'_, Inner>,
        tag: u64,
        role: Role,
    ) -> Result<Word, WaitError> {
        let native = NativeWaiter::new();
        let waiter = Link::to_thread(&native);
        if let Role::Sender(word) = role {
            native.waiter.value.set(word);
        }
        // SAFETY: we do not return before the latch is open or the waiter is removed.
        unsafe { state.queue(role).push(waiter) };
        let capacity = state.capacity;
        let naps = state.naps.take_turn(capacity);
        let waiting = match role {
            Role::Sender(_) => TaskState::Sending { tag },
            Role::Receiver => TaskState::Receiving { tag },
        };
        drop(state);

        if naps {
            let has_paid = backoff::nap(|| self.state.lock().buffer.len());
            self.state.lock().naps.note(has_paid);
        } else {
            backoff::spin(|| native.latch.is_open());
        }
        let shared = &self.scheduler.shared;
        while !native.latch.is_open() {
            if let Err(error) =
                stackwalk::blocking(|| shared.idle.await_latch(shared, &native.latch, waiting))
                && self.state.lock().queue(role).remove(waiter)
            {
                return Err(error);
            }
        }
        Ok(native.waiter.value.get())
    }
}
