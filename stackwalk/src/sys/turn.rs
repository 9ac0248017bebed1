//! The right to suspend threads. Two threads that stopped each other would both wait for ever; with one
//! suspender in the process at a time, a suspender is never frozen.
//!
//! It is one word, since its holder takes it again while a thread that wants it is frozen (rule 11).

use crate::sys::{futex_wait, futex_wake, thread_id};
use std::marker::PhantomData;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

/// The id of the holder's thread, or zero.
static HOLDER: AtomicU32 = AtomicU32::new(0);
/// How many times it holds it. Only the holder uses this.
static DEPTH: AtomicU32 = AtomicU32::new(0);
/// Only a hint.
static WAITING: AtomicU32 = AtomicU32::new(0);

/// How long a newcomer leaves a free turn to those that were waiting, who have yet to wake.
const HEAD_START: Duration = Duration::from_micros(200);

#[derive(Debug)]
pub(crate) struct Turn(PhantomData<std::sync::MutexGuard<'static, ()>>);

impl Turn {
    pub(crate) fn take(deadline: Instant) -> Option<Self> {
        let me = thread_id().cast_unsigned();
        if HOLDER.load(Relaxed) != me {
            if WAITING.fetch_add(1, Relaxed) > 0 {
                futex_wait(&HOLDER, 0, Some(HEAD_START));
            }
            // Pairs with the Release in `drop`.
            while let Err(holder) = HOLDER.compare_exchange(0, me, Acquire, Relaxed)
                && let Some(left) = deadline.checked_duration_since(Instant::now())
            {
                futex_wait(&HOLDER, holder, Some(left));
            }
            WAITING.fetch_sub(1, Relaxed);
        }
        (HOLDER.load(Relaxed) == me).then(|| {
            DEPTH.fetch_add(1, Relaxed);
            Self(PhantomData)
        })
    }

    /// In a forked child, whose one thread holds none.
    #[cfg(unix)]
    pub(super) fn reset() {
        for word in [&HOLDER, &DEPTH, &WAITING] {
            word.store(0, Relaxed);
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if DEPTH.fetch_sub(1, Relaxed) == 1 {
            // Pairs with the Acquire in `take`.
            HOLDER.store(0, Release);
            futex_wake(&HOLDER);
        }
    }
}
