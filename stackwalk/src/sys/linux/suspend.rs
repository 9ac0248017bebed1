//! Suspending any thread of the process by its id. The thread needs no state of its own for that.
//!
//! The suspender writes the id in a table, and signals. The handler looks for its own id there, replaces it with the
//! address of its registers, and waits. So a signal that merges with another loses nothing, and one that comes late
//! finds nothing to do.
//!
//! ```text
//!         suspender            thread, in its handler
//!   free ───────────▶ its id ─────────────────────────▶ address of its `Frozen`
//!    ▲ ◀────────────────┘ suspender, giving up              │
//!    └──────────────────────────────────────────────────────┘ suspender
//! ```

use super::{Context, Refused, Signal, ThreadHandle, futex_wait, futex_wake, thread_id};
use crate::addr::StackAddr;
use crate::sys::{Stopped, ThreadSanitizer, Turn};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicUsize};
use std::time::Instant;
use std::{io, ptr};

/// Only the holder of the [`Turn`] uses `thread` and `holders`.
#[derive(Debug)]
struct Request {
    state: AtomicUsize,
    thread: AtomicI32,
    holders: AtomicU32,
}

const FREE: usize = 0;

/// Odd, as the address of a `Frozen` is not.
fn asking(thread: i32) -> usize {
    (thread as usize) << 1 | 1
}

/// Only the pages that have been used take memory.
static REQUESTS: [Request; 1 << 16] = [const {
    Request { state: AtomicUsize::new(FREE), thread: AtomicI32::new(0), holders: AtomicU32::new(0) }
}; _];
/// All beyond this many are free. Relaxed: sending the signal orders it.
static IN_USE: AtomicUsize = AtomicUsize::new(0);
/// Changes when a thread has frozen. The one suspender sleeps on it.
static ANSWERS: AtomicU32 = AtomicU32::new(0);

fn requests() -> &'static [Request] {
    &REQUESTS[..IN_USE.load(Relaxed)]
}

/// It lies in the frame of the handler, which returns only once `may_go` is set.
struct Frozen<'a> {
    stopped: Stopped<'a>,
    control_block: usize,
    may_go: AtomicU32,
}

/// A request that a thread stop. Dropping the last one for that thread withdraws it, or resumes the thread.
#[derive(Debug)]
pub(crate) struct Suspension(&'static Request);

impl Suspension {
    /// Gives `None` if the thread has exited. It does not allocate. `thread` is not the caller, `signal` is installed,
    /// and the result is dropped before the turn.
    pub(crate) fn ask(
        _turn: &Turn,
        thread: &ThreadHandle,
        signal: Signal,
    ) -> Result<Option<Self>, Refused> {
        let id = thread.id();
        let with_thread = |id| requests().iter().find(|it| it.thread.load(Relaxed) == id);
        let request = (with_thread(id).or_else(|| with_thread(0)))
            .or_else(|| {
                REQUESTS.get(requests().len()).inspect(|_| _ = IN_USE.fetch_add(1, Relaxed))
            })
            .ok_or(Refused { call: "suspending", cause: io::ErrorKind::QuotaExceeded.into() })?;
        let asked = Self(request);
        if request.holders.fetch_add(1, Relaxed) > 0 {
            return Ok(Some(asked));
        }
        request.thread.store(id, Relaxed);
        // Relaxed: the request carries no data.
        request.state.store(asking(id), Relaxed);
        Ok(signal.send(id)?.then_some(asked))
    }

    pub(crate) fn stopped(&self) -> Option<Stopped<'_>> {
        self.frozen().map(|frozen| frozen.stopped)
    }

    /// Its `pthread_t`, if it has stopped.
    pub(super) fn control_block(&self) -> Option<usize> {
        self.frozen().map(|frozen| frozen.control_block)
    }

    /// The thread has stopped. ThreadSanitizer runs a handler later than its signal came, with the registers of then.
    pub(crate) fn sp(&self) -> StackAddr {
        let frozen = self.frozen().expect("it has stopped");
        let handlers = StackAddr(ptr::from_ref(frozen).addr());
        if ThreadSanitizer::get().is_some() { handlers } else { frozen.stopped.context.sp() }
    }

    fn frozen(&self) -> Option<&Frozen<'_>> {
        // Pairs with the Release in `freeze_if_asked`: we see all that the thread wrote before.
        // SAFETY: the thread stays in its handler for as long as `self` lives.
        unsafe { frozen_at(self.0.state.load(Acquire)).as_ref() }
    }

    /// Sleeps until `is_enough` or the deadline. It is asked again whenever a thread has stopped.
    pub(crate) fn await_stops(deadline: Instant, mut is_enough: impl FnMut() -> bool) {
        // Pairs with the Release in `freeze_if_asked`: an answer is either seen, or ends the wait.
        while let answers = ANSWERS.load(Acquire)
            && !is_enough()
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            futex_wait(&ANSWERS, answers, Some(left));
        }
    }
}

fn frozen_at<'a>(state: usize) -> *const Frozen<'a> {
    ptr::with_exposed_provenance(if state & 1 == 0 { state } else { 0 })
}

impl Drop for Suspension {
    fn drop(&mut self) {
        if self.0.holders.fetch_sub(1, Relaxed) > 1 {
            return;
        }
        self.0.thread.store(0, Relaxed);
        // Acquire, as in `frozen`.
        let frozen = frozen_at(self.0.state.swap(FREE, Acquire));
        if !frozen.is_null() {
            // SAFETY: it lives until the store. Waking uses only the address.
            let may_go = unsafe { &raw const (*frozen).may_go };
            // Pairs with the Acquire in `freeze_if_asked`: our reads of its registers and stacks end before it runs on.
            // SAFETY: as above.
            unsafe { &*may_go }.store(1, Release);
            futex_wake(may_go);
        }
        let last = requests().iter().rposition(|it| it.thread.load(Relaxed) != 0);
        IN_USE.store(last.map_or(0, |last| last + 1), Relaxed);
    }
}

/// Waits out a suspension of the calling thread, if one has been asked for, and says whether it had.
pub(super) fn freeze_if_asked(context: Context<'_>) -> bool {
    let asked = asking(thread_id());
    let Some(request) = requests().iter().find(|it| it.state.load(Relaxed) == asked) else {
        return false;
    };
    let frozen = Frozen {
        stopped: Stopped { context, since: Instant::now() },
        control_block: super::thread::pthread_self(),
        may_go: 0.into(),
    };
    let address = ptr::from_ref(&frozen).expose_provenance();
    // Pairs with the Acquire in `frozen`: publishes the registers and the thread's stacks.
    if request.state.compare_exchange(asked, address, Release, Relaxed).is_err() {
        return false;
    }
    // Pairs with the Acquire in `await_stops`.
    ANSWERS.fetch_add(1, Release);
    futex_wake(&ANSWERS);
    // Pairs with the Release in `drop`.
    while frozen.may_go.load(Acquire) == 0 {
        futex_wait(&frozen.may_go, 0, None);
    }
    true
}

/// In a forked child, whose one thread holds none.
pub(super) fn forget_requests() {
    for request in requests() {
        request.state.store(FREE, Relaxed);
        request.thread.store(0, Relaxed);
        request.holders.store(0, Relaxed);
    }
    IN_USE.store(0, Relaxed);
    Turn::reset();
}
