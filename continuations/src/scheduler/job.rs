//! A task's closure, kept in its record until it first runs.

use std::mem::{ManuallyDrop, MaybeUninit};

type Storage = MaybeUninit<[usize; 8]>;

struct Operations {
    call: unsafe fn(*const Storage),
    drop: unsafe fn(*mut Storage),
}

/// A `Box<dyn FnOnce()>` that needs no allocation for a closure of up to 64 bytes.
pub(super) struct Job {
    operations: &'static Operations,
    closure: Storage,
}

impl Job {
    /// A place for [`fill`](Self::fill).
    #[inline]
    pub(super) fn empty() -> Self {
        Self { operations: &Operations { call: |_| {}, drop: |_| {} }, closure: Storage::uninit() }
    }

    /// Puts `closure` in an empty job. Moving a job that has just been made would stall the
    /// processor, so it is made where it stays.
    #[inline(always)]
    pub(super) fn fill<F: FnOnce()>(&mut self, closure: F) {
        if size_of::<F>() <= size_of::<Storage>() && align_of::<F>() <= align_of::<Storage>() {
            // SAFETY: `F` fits in size and alignment.
            unsafe { self.store(closure) }
        } else {
            // The box is freed before the call, since an abandoned task never returns from that.
            let (boxed, unbox) = (Box::new(closure), |boxed: Box<F>| *boxed);
            // SAFETY: the closure holds only the box, which is one word.
            unsafe { self.store(move || unbox(boxed)()) }
        }
    }

    /// # Safety
    /// `F` fits the storage in size and alignment.
    #[inline(always)]
    unsafe fn store<F: FnOnce()>(&mut self, closure: F) {
        self.operations = &Operations {
            // SAFETY: the storage holds an `F`, and `Job::call` gives it up.
            call: |storage| unsafe { storage.cast::<F>().read()() },
            // SAFETY: the storage holds an `F`, and the job is being dropped.
            drop: |storage| unsafe { storage.cast::<F>().drop_in_place() },
        };
        // SAFETY: the storage is large and aligned enough for an `F`, and holds nothing yet.
        unsafe { self.closure.as_mut_ptr().cast::<F>().write(closure) };
    }

    /// Runs the closure straight from where it lies, so that no copy of the storage stays
    /// on the task's stack. `job` may go away as soon as the closure has started.
    ///
    /// # Safety
    /// `job` is valid, and is not used again.
    #[inline]
    pub(super) unsafe fn call(job: *const ManuallyDrop<Self>) {
        let job = job.cast::<Self>();
        // SAFETY: the operations were made for this closure, and `ManuallyDrop` prevents a second drop.
        unsafe { ((*job).operations.call)(&raw const (*job).closure) }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // SAFETY: the operations were made for this closure, which has not been called.
        unsafe { (self.operations.drop)(&raw mut self.closure) }
    }
}
