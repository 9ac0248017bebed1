//! A task's record. Who may touch what:
//!
//! 1. A live task is in exactly one place: a run queue, a channel, the timers, a home's queue, or the
//!    hands of a carrier. Whoever takes it out may put it somewhere else.
//! 2. A task queues itself in a channel or the timers *before* it switches out, so a carrier that
//!    takes it from a run queue must wait until `on_carrier` is clear.
//! 3. After that, `stage` and the grant are that carrier's, except as the rules of compact stacks
//!    give a fiber to the holder of its home's permit. A task that is listed as deep is taken off that list first.
//! 4. The atomics of [`TaskHeader`] may be read by anyone at any time, even in a record that is free.

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};

use stackwalk::StackId;

use super::job::Job;
use super::waiter::Waiter;
use crate::stack::compact::{CompactFiber, HomeId};
use crate::stack::{Fiber, StackMemory};

/// What a task is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TaskState {
    /// It waits for a carrier, or for its home.
    Runnable,
    /// A carrier runs it.
    Running,
    /// It waits for a timer.
    Sleeping,
    /// It waits for a channel to take its value.
    Sending {
        /// The tag that the channel is open under.
        tag: u64,
    },
    /// It waits for a value from a channel.
    Receiving {
        /// The tag that the channel is open under.
        tag: u64,
    },
}

/// One live task, as [`Handle::for_each_task`](super::Handle::for_each_task) found it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TaskInfo {
    /// What it was spawned with.
    pub label: u64,
    /// What it is doing.
    pub state: TaskState,
    /// Its own stack, once it has first run. Continuations that it has resumed have theirs.
    pub stack: Option<StackId>,
}

/// [`TaskState`] in one byte. Zeroed memory is a free record.
#[derive(Clone, Copy)]
pub(super) enum Status {
    Free = 0,
    Runnable,
    Running,
    Sleeping,
    Sending,
    Receiving,
}

/// Only `on_carrier` orders anything: a reader that needs an exact description stops the world.
struct TaskHeader {
    label: AtomicU64,
    awaited_tag: AtomicU64,
    /// Or [`NO_STACK`].
    stack: AtomicU64,
    /// Like the grant, these two are its carrier's.
    departure: AtomicU8,
    is_listed_as_deep: AtomicBool,
    status: AtomicU8,
    on_carrier: AtomicBool,
    /// The home whose permit was passed to it while it waited, or [`NO_HOME`].
    granted: AtomicU32,
}

const NO_HOME: u32 = u32::MAX;
const NO_STACK: u64 = u64::MAX;

/// How a task last left its carrier.
#[derive(Clone, Copy)]
pub(super) enum Departure {
    /// Or it has not yet run.
    Parked,
    Yielded,
    /// It yielded, and the time slice was over.
    Preempted,
}

/// It has no destructor, so that a record can be overwritten.
pub(super) enum Stage {
    Unstarted(ManuallyDrop<Job>),
    Dedicated(Fiber, ManuallyDrop<StackMemory>),
    Compact(CompactFiber),
}

#[repr(C, align(64))]
pub(super) struct Task {
    /// First, so that a queued waiter leads to its task, and the slab's link spares the header.
    waiter: Waiter,
    header: TaskHeader,
    stage: UnsafeCell<Stage>,
}

/// The address of a record in the scheduler's slab, which stays mapped for as long as any handle,
/// channel or carrier of that scheduler exists. Only they hold one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TaskRef(NonNull<Task>);

// SAFETY: the module's rules hand a task from thread to thread, as `Handle::spawn` allows.
unsafe impl Send for TaskRef {}

impl TaskRef {
    /// # Safety
    /// `cell` is a cell of the slab of records. If it is free, it is only started or described.
    #[inline]
    pub(super) unsafe fn from_raw(cell: NonNull<u8>) -> Self {
        Self(cell.cast())
    }

    #[inline]
    pub(super) fn into_raw(self) -> NonNull<u8> {
        self.0.cast()
    }

    /// Makes a runnable task of a free record.
    ///
    /// # Safety
    /// The caller has just taken the cell from a magazine.
    #[inline(always)]
    pub(super) unsafe fn start(self, label: u64, closure: impl FnOnce()) {
        let task = self.0.as_ptr();
        // SAFETY: the cell is ours, but for the header (rule 4).
        unsafe {
            (&raw mut (*task).waiter).write(Waiter::new());
            self.stage().write(Stage::Unstarted(ManuallyDrop::new(Job::empty())));
            let Stage::Unstarted(job) = &mut *self.stage() else { unreachable!() };
            job.fill(closure);
        }
        let header = self.header();
        header.label.store(label, Relaxed);
        header.stack.store(NO_STACK, Relaxed);
        self.set_departure(Departure::Parked);
        self.set_listed_as_deep(false);
        header.on_carrier.store(false, Relaxed);
        header.granted.store(NO_HOME, Relaxed);
        self.set_status(Status::Runnable);
    }

    #[inline]
    fn header(&self) -> &TaskHeader {
        // SAFETY: the record is mapped, and its atomics are valid even when zeroed (rule 4).
        unsafe { &(*self.0.as_ptr()).header }
    }

    #[inline]
    pub(super) fn waiter(&self) -> &Waiter {
        // SAFETY: `start` wrote it.
        unsafe { &(*self.0.as_ptr()).waiter }
    }

    #[inline]
    pub(super) fn grant(self, home: HomeId) {
        self.header().granted.store(home.0, Relaxed);
    }

    #[inline]
    pub(super) fn take_grant(self) -> Option<HomeId> {
        let home = self.header().granted.load(Relaxed);
        (home != NO_HOME).then(|| {
            self.header().granted.store(NO_HOME, Relaxed);
            HomeId(home)
        })
    }

    #[inline]
    pub(super) fn stage(self) -> *mut Stage {
        // SAFETY: the record is mapped.
        UnsafeCell::raw_get(unsafe { &raw const (*self.0.as_ptr()).stage })
    }

    #[inline]
    pub(super) fn is_on_carrier(self) -> bool {
        // Pairs with the Release in `set_on_carrier`.
        self.header().on_carrier.load(Acquire)
    }

    #[inline]
    pub(super) fn set_on_carrier(self, on_carrier: bool) {
        // Pairs with the Acquire in `is_on_carrier`: publishes the parked stack and the stage.
        self.header().on_carrier.store(on_carrier, Release);
    }

    #[inline]
    pub(super) fn set_status(self, status: Status) {
        self.header().status.store(status as u8, Relaxed);
    }

    #[inline]
    pub(super) fn set_waiting(self, status: Status, tag: u64) {
        self.header().awaited_tag.store(tag, Relaxed);
        self.set_status(status);
    }

    #[inline]
    pub(super) fn set_stack(self, stack: StackId) {
        self.header().stack.store(stack.to_bits(), Relaxed);
    }

    #[inline]
    pub(super) fn set_departure(self, departure: Departure) {
        self.header().departure.store(departure as u8, Relaxed);
    }

    #[inline]
    pub(super) fn has_departed(self, departure: Departure) -> bool {
        self.header().departure.load(Relaxed) == departure as u8
    }

    #[inline]
    pub(super) fn is_listed_as_deep(self) -> bool {
        self.header().is_listed_as_deep.load(Relaxed)
    }

    #[inline]
    pub(super) fn set_listed_as_deep(self, is_listed: bool) {
        self.header().is_listed_as_deep.store(is_listed, Relaxed);
    }

    /// `None` for a free record.
    pub(super) fn describe(self) -> Option<TaskInfo> {
        let header = self.header();
        let (status, tag) = (header.status.load(Relaxed), header.awaited_tag.load(Relaxed));
        let states = [
            (Status::Runnable, TaskState::Runnable),
            (Status::Running, TaskState::Running),
            (Status::Sleeping, TaskState::Sleeping),
            (Status::Sending, TaskState::Sending { tag }),
            (Status::Receiving, TaskState::Receiving { tag }),
        ];
        let (_, state) = states.into_iter().find(|&(candidate, _)| candidate as u8 == status)?;
        let stack = Some(header.stack.load(Relaxed))
            .filter(|&bits| bits != NO_STACK)
            .map(StackId::from_bits);
        Some(TaskInfo { label: header.label.load(Relaxed), state, stack })
    }
}

// A million parked tasks pay for every word, wherever a context takes only two.
const _: () = assert!(
    crate::sys::IS_MODEL || size_of::<crate::sys::Context>() > 16 || size_of::<Task>() == 128
);
