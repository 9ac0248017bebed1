//! The queue of those who wait on a channel, linked through the waiters themselves.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use super::idle::Latch;
use super::task::TaskRef;
use super::{Shared, Worker};

/// A channel's value, with its type erased.
pub(super) type Word = MaybeUninit<u64>;

/// The first field of a task's record and of a [`NativeWaiter`].
///
/// While it is queued, the channel's lock guards it. Whoever takes it out owns it until they wake it.
pub(super) struct Waiter {
    next: Cell<Option<Link>>,
    /// What a sender offers, or what a receiver is given.
    pub(super) value: Cell<Word>,
}

impl Waiter {
    #[inline]
    pub(super) fn new() -> Self {
        Self { next: Cell::new(None), value: Cell::new(Word::uninit()) }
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
        Self { waiter: Waiter::new(), latch: Latch::default() }
    }
}

/// The address of a task's record, or that of a [`NativeWaiter`] with its lowest bit set.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Link(NonNull<u8>);

impl Link {
    const NATIVE: usize = 1;

    #[inline]
    pub(super) fn to_task(task: TaskRef) -> Self {
        Self(task.into_raw())
    }

    pub(super) fn to_thread(native: &NativeWaiter) -> Self {
        Self(NonNull::from(native).cast().map_addr(|address| address | Self::NATIVE))
    }

    #[inline]
    fn waiter(self) -> *const Waiter {
        self.0.as_ptr().map_addr(|address| address & !Self::NATIVE).cast()
    }
}

/// A waiter that has left its queue and has yet to be woken.
#[must_use]
pub(super) struct Dequeued(Link);

impl Dequeued {
    #[inline]
    pub(super) fn value(&self) -> &Cell<Word> {
        // SAFETY: it waits until it is woken, which takes `self`.
        unsafe { &(*self.0.waiter()).value }
    }

    #[inline(always)]
    pub(super) fn wake(self, shared: &Shared, worker: Option<&Worker>) {
        let Self(link) = self;
        if link.0.addr().get() & Link::NATIVE == 0 {
            // SAFETY: without the bit, the link is the address of a task's record.
            shared.make_runnable(unsafe { TaskRef::from_raw(link.0) }, worker);
        } else {
            let native = link.waiter().cast::<NativeWaiter>();
            // SAFETY: we took it from the queue, so its thread waits for us and nobody else.
            unsafe { shared.idle.open_latch(&raw const (*native).latch) };
        }
    }
}

/// First in, first out.
#[derive(Default)]
pub(super) struct WaitQueue {
    first: Option<Link>,
    /// Meaningless while `first` is `None`.
    last: Option<Link>,
}

// SAFETY: queued waiters may be used by any thread that holds the queue.
unsafe impl Send for WaitQueue {}

impl WaitQueue {
    pub(super) fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    /// # Safety
    /// `waiter` is in no queue, and stays valid until it has been woken or removed.
    #[inline]
    pub(super) unsafe fn push(&mut self, waiter: Link) {
        // SAFETY: the waiter is valid, and in no queue through which another could reach it.
        unsafe { &*waiter.waiter() }.next.set(None);
        match self.first.and(self.last.replace(waiter)) {
            // SAFETY: it is queued.
            Some(last) => unsafe { &*last.waiter() }.next.set(Some(waiter)),
            None => self.first = Some(waiter),
        }
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<Dequeued> {
        let waiter = self.first?;
        // SAFETY: it is queued.
        self.first = unsafe { &*waiter.waiter() }.next.get();
        Some(Dequeued(waiter))
    }

    /// Takes out a waiter that gives up, and says whether it was still here.
    pub(super) fn remove(&mut self, waiter: Link) -> bool {
        // SAFETY: it is given only those that are queued.
        let next = |link: Link| unsafe { &(*link.waiter()).next };
        let (mut before, mut at) = (None, self.first);
        while let Some(other) = at.filter(|&other| other != waiter) {
            (before, at) = (at, next(other).get());
        }
        let Some(after) = at.map(|found| next(found).get()) else { return false };
        match before {
            Some(before) => next(before).set(after),
            None => self.first = after,
        }
        if after.is_none() {
            self.last = before;
        }
        true
    }
}
