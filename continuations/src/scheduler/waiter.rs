//! The queue of those who wait on a channel, linked through the waiters themselves.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use super::idle::Latch;
use super::task::TaskRef;

/// A channel's value, with its type erased.
pub(super) type Word = MaybeUninit<u64>;

/// The first field of a task's record and of a [`NativeWaiter`].
///
/// While it is queued, the channel's lock guards it. Whoever takes it out owns it until they wake it.
#[repr(C)]
pub(super) struct Waiter {
    next: Cell<Option<NonNull<Waiter>>>,
    /// What a sender offers, or what a receiver is given.
    pub(super) value: Cell<Word>,
    is_task: bool,
}

impl Waiter {
    pub(super) fn for_task() -> Self {
        Self { next: Cell::new(None), value: Cell::new(Word::uninit()), is_task: true }
    }
}

/// A thread that waits. Its stack stays where it is meanwhile, so this can lie there.
#[repr(C)]
pub(super) struct NativeWaiter {
    pub(super) waiter: Waiter,
    pub(super) latch: Latch,
}

impl NativeWaiter {
    pub(super) fn new() -> Self {
        Self { waiter: Waiter { is_task: false, ..Waiter::for_task() }, latch: Latch::default() }
    }
}

/// Who a [`Waiter`] is part of.
pub(super) enum Party {
    Task(TaskRef),
    Native(*const Latch),
}

/// A waiter that has left its queue and has yet to be woken.
#[must_use]
pub(super) struct Dequeued(NonNull<Waiter>);

impl Dequeued {
    pub(super) fn value(&self) -> &Cell<Word> {
        // SAFETY: it waits until it is woken, which takes `into_party`.
        unsafe { &self.0.as_ref().value }
    }

    pub(super) fn into_party(self) -> Party {
        // SAFETY: it is still waiting, and `is_task` says which record it begins.
        unsafe {
            if self.0.as_ref().is_task {
                Party::Task(TaskRef::from_raw(self.0.cast()))
            } else {
                Party::Native(&raw const (*self.0.cast::<NativeWaiter>().as_ptr()).latch)
            }
        }
    }
}

/// First in, first out.
#[derive(Default)]
pub(super) struct WaitQueue {
    first: Option<NonNull<Waiter>>,
    /// Meaningless while `first` is `None`.
    last: Option<NonNull<Waiter>>,
}

// SAFETY: queued waiters may be used by any thread that holds the queue.
unsafe impl Send for WaitQueue {}

impl WaitQueue {
    pub(super) fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    /// # Safety
    /// `waiter` points to a whole task record or [`NativeWaiter`] that is in no queue, and stays
    /// valid until it has been woken or removed.
    pub(super) unsafe fn push(&mut self, waiter: NonNull<Waiter>) {
        // SAFETY: the caller's promise.
        unsafe { waiter.as_ref() }.next.set(None);
        match self.first.and(self.last.replace(waiter)) {
            // SAFETY: it is queued.
            Some(last) => unsafe { last.as_ref() }.next.set(Some(waiter)),
            None => self.first = Some(waiter),
        }
    }

    pub(super) fn pop(&mut self) -> Option<Dequeued> {
        let waiter = self.first?;
        // SAFETY: it is queued.
        self.first = unsafe { waiter.as_ref() }.next.get();
        Some(Dequeued(waiter))
    }

    /// Takes out a waiter that gives up, and says whether it was still here.
    pub(super) fn remove(&mut self, waiter: NonNull<Waiter>) -> bool {
        let mut rest = std::mem::take(self);
        let mut found = false;
        while let Some(Dequeued(other)) = rest.pop() {
            if other == waiter {
                found = true;
            } else {
                // SAFETY: it was queued until just now.
                unsafe { self.push(other) };
            }
        }
        found
    }
}
