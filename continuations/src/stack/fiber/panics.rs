//! Moves panics between a thread and a fiber that leaves while it is unwinding.
//!
//! The standard library counts panics by thread: raising one adds to the count, and catching one
//! subtracts from it. Nothing else changes it. So a thread lowers its count by catching a [`Spare`],
//! a panic that was raised elsewhere and paused, and restores it by raising the next spare.

use std::sync::Mutex;
use std::{panic, thread};

use stackwalk::internal::undisturbed;

use crate::stack::memory::StackMemory;
use crate::sys::{Context, Link};

/// Only ever tried: in a forked child its holder may be missing.
static SPARES: Mutex<Vec<Spare>> = Mutex::new(Vec::new());
const MOST_SPARES: usize = 64;

/// One load, unless a panic is under way somewhere in the process.
#[inline(always)]
pub(crate) fn is_panicking() -> bool {
    cfg!(panic = "unwind") && thread::panicking()
}

/// Panics that no thread counts for now, each with the memory on which it will be raised again. Dropping it gives
/// them to the calling thread.
#[must_use]
pub(super) struct Panics(Vec<StackMemory>);

impl Panics {
    /// Any for which there is no spare, and no thread or memory to make one, stay with the thread.
    #[inline(never)]
    pub(super) fn take_from_thread() -> Self {
        let mut taken = Vec::new();
        while thread::panicking()
            && let Some(spare) = Spare::pooled().or_else(Spare::from_another_thread)
        {
            taken.push(spare.catch());
        }
        Self(taken)
    }
}

impl Drop for Panics {
    /// Not inlined, since the caller may have changed threads.
    #[inline(never)]
    fn drop(&mut self) {
        for spare in self.0.drain(..).map(Spare::raise) {
            if let Ok(mut spares) = SPARES.try_lock()
                && spares.len() < MOST_SPARES
            {
                spares.push(spare);
            }
        }
    }
}

/// A panic that is paused in a destructor, on a stack of its own. Dropping it forgets the panic.
struct Spare {
    context: Context,
    memory: StackMemory,
}

// SAFETY: its frames hold only the panic, which has no payload, and refer to no thread-local.
unsafe impl Send for Spare {}

impl Spare {
    /// Enough for the unwinder, and for a signal handler.
    const STACK: usize = 128 << 10;

    fn pooled() -> Option<Self> {
        SPARES.try_lock().ok()?.pop()
    }

    /// That thread's count ends with it.
    fn from_another_thread() -> Option<Self> {
        let raise = || StackMemory::map(Self::STACK).ok().map(Self::raise);
        undisturbed(|| thread::Builder::new().spawn(raise).ok()?.join().ok()?)
    }

    /// Adds one to the calling thread's count.
    fn raise(memory: StackMemory) -> Self {
        struct Pause(*const Link);
        impl Drop for Pause {
            fn drop(&mut self) {
                // SAFETY: it is dropped on the stack whose link it has.
                unsafe { (*self.0).suspend(0) };
            }
        }

        let link = Link::of(memory.bounds());
        let raise = move || {
            let _pause = Pause(link);
            panic::resume_unwind(Box::new(()))
        };
        let entry = move || panic::catch_unwind(panic::AssertUnwindSafe(raise)).unwrap_or(0);
        // SAFETY: the memory is a guarded stack, and stays with the context.
        let mut context = unsafe { Context::new(memory.bounds(), entry) };
        // SAFETY: it has not run yet.
        unsafe { context.resume(0) };
        Self { context, memory }
    }

    /// Subtracts one from the calling thread's count.
    fn catch(mut self) -> StackMemory {
        // SAFETY: `raise` left it suspended.
        unsafe { self.context.resume(0) };
        self.memory
    }
}
