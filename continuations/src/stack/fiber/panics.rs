//! Moves panics between a thread and a fiber that leaves while it is unwinding.
//!
//! The standard library counts panics by thread: raising one adds to the count, and catching one
//! subtracts from it. Nothing else changes it. So a thread lowers its count by catching a [`Spare`],
//! a panic that was raised elsewhere and paused, and restores it by raising the next spare.

use std::mem::ManuallyDrop;
use std::sync::Mutex;
use std::{panic, thread};

use corosensei::Yielder;

use super::BorrowedStack;
use crate::stack::memory::StackMemory;

/// Only ever tried: in a forked child its holder may be missing.
static SPARES: Mutex<Vec<Spare>> = Mutex::new(Vec::new());

/// One load, unless a panic is under way somewhere in the process.
#[inline(always)]
pub(super) fn is_panicking() -> bool {
    cfg!(panic = "unwind") && thread::panicking()
}

/// How many panics no thread counts for now.
#[must_use]
pub(super) struct Panics(usize);

impl Panics {
    /// Any for which there is no spare, and no thread or memory to make one, stay with the thread.
    #[inline(never)]
    pub(super) fn take_from_thread() -> Self {
        let mut taken = 0;
        while thread::panicking()
            && let Some(spare) = Spare::pooled().or_else(Spare::from_another_thread)
        {
            spare.catch();
            taken += 1;
        }
        Self(taken)
    }

    /// Not inlined, since the caller may have changed threads.
    #[inline(never)]
    pub(super) fn give_to_thread(self) {
        for _ in 0..self.0 {
            // Going on without would take the thread's count below zero at the catch.
            let spare = Spare::raise().expect("no memory for a stack, to resume an unwinding");
            if let Ok(mut spares) = SPARES.try_lock() {
                spares.push(spare);
            }
        }
    }
}

/// A panic that is paused in a destructor, on a stack of its own. Dropping it forgets the panic.
struct Spare {
    coroutine: ManuallyDrop<corosensei::Coroutine<(), (), (), BorrowedStack>>,
    _memory: StackMemory,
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
        thread::Builder::new().spawn(Self::raise).ok()?.join().ok()?
    }

    /// Adds one to the calling thread's count.
    fn raise() -> Option<Self> {
        struct Pause<'a>(&'a Yielder<(), ()>);
        impl Drop for Pause<'_> {
            fn drop(&mut self) {
                self.0.suspend(());
            }
        }

        let memory = StackMemory::map(Self::STACK).ok()?;
        let stack = BorrowedStack::new(memory.bounds());
        let mut coroutine = corosensei::Coroutine::with_stack(stack, |yielder, ()| {
            _ = panic::catch_unwind(panic::AssertUnwindSafe(|| {
                let _pause = Pause(yielder);
                panic::resume_unwind(Box::new(()))
            }));
        });
        coroutine.resume(());
        Some(Self { coroutine: ManuallyDrop::new(coroutine), _memory: memory })
    }

    /// Subtracts one from the calling thread's count.
    fn catch(mut self) {
        self.coroutine.resume(());
    }
}
