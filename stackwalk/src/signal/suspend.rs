//! Stopping another thread at whatever instruction it has reached.
//!
//! ```text
//!          suspender                thread, in its handler
//!   RUNNING ───────▶ ASKED ───────────────────────────────▶ FROZEN
//!      ▲ ◀─────────────┘ suspender, giving up                 │
//!      └──────────────────────────────────────────────────────┘ suspender
//! ```
//!
//! Where there are no signals, the suspender stops the thread and takes that step for it.
//! The thread's exit turns `RUNNING` or `ASKED` into `EXITED`.

use std::cell::UnsafeCell;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicUsize};
use std::time::{Duration, Instant};

use super::registration::{self, Listeners};
use super::{Context, Error, Signal};
use crate::sys::Turn;
use crate::sys::{Target, futex_wait, futex_wake, thread_id};

const RUNNING: u32 = 0;
const ASKED: u32 = 1;
const FROZEN: u32 = 2;
const EXITED: u32 = 3;

/// Changes when a thread that was asked has frozen or exited. The one suspender sleeps on it.
static ANSWERS: AtomicU32 = AtomicU32::new(0);

/// How long one request stands. Then other suspenders get a turn, and the signal is sent again in
/// case it merged with a foreign one or found the thread changing its registrations.
pub(crate) const ATTEMPT: Duration = Duration::from_millis(2);

/// A thread that others can suspend. The handle may outlive it.
#[derive(Clone, Debug)]
pub struct Thread(Arc<ThreadState>);

#[derive(Debug)]
struct ThreadState {
    /// It changes only in a forked child, while that has one thread.
    id: AtomicI32,
    state: AtomicU32,
    /// Written by whoever makes it `FROZEN`, just before, and good until that ends.
    stop: UnsafeCell<Option<Stop<'static>>>,
    /// How many [`Suspended`] exist. Guarded by the [`Turn`].
    depth: AtomicUsize,
    target: Target,
    /// They are freed only once it has `EXITED`.
    listeners: *const Listeners,
}

// SAFETY: `state` hands `stop` and the listeners from one thread to the next.
unsafe impl Send for ThreadState {}
// SAFETY: as for `Send`.
unsafe impl Sync for ThreadState {}
impl std::panic::RefUnwindSafe for ThreadState {}

struct Stop<'a> {
    context: Context<'a>,
    since: Instant,
}

impl Thread {
    /// The calling thread. Fails only among the last destructors of a thread that is exiting.
    pub fn current() -> Result<Thread, Error> {
        registration::current_thread()
    }

    pub(super) fn describe_caller(listeners: *const Listeners) -> Result<Thread, Error> {
        let (id, state, stop, depth) = (thread_id().into(), RUNNING.into(), None.into(), 0.into());
        let target = Target::of_caller()?;
        Ok(Thread(Arc::new(ThreadState { id, state, stop, depth, target, listeners })))
    }

    /// In a forked child, for the thread that forked.
    pub(super) fn renew(&self) {
        self.0.id.store(thread_id(), Relaxed);
        self.0.state.store(RUNNING, Relaxed);
        self.0.depth.store(0, Relaxed);
    }

    /// The name that the system has for the thread, as debuggers show it.
    pub fn name(&self) -> String {
        crate::sys::thread_name(self.id())
    }

    /// The kernel's id of the thread.
    pub fn id(&self) -> i32 {
        self.0.id.load(Relaxed)
    }

    /// Stops the thread until the result is dropped. Suspensions nest, and a caller may hold those
    /// of several threads; any other caller in the process waits until it holds none.
    ///
    /// The thread may be stopped inside the allocator or holding any lock. Until it is resumed,
    /// allocating, locking or printing can deadlock.
    pub fn suspend(&self, signal: Signal, deadline: Instant) -> Result<Suspended<'_>, Error> {
        if self.is_caller() {
            return Err(Error::OwnThread);
        }
        loop {
            match suspend_any(&[self], signal, deadline.min(Instant::now() + ATTEMPT)) {
                Err(Error::Unanswered) if Instant::now() < deadline => {}
                outcome => return outcome.map(|(_, suspended)| suspended),
            }
        }
    }

    pub(crate) fn is_caller(&self) -> bool {
        self.state() != EXITED && self.id() == thread_id()
    }

    fn state(&self) -> u32 {
        // Pairs with the Release in `freeze`: we see all that the thread wrote before.
        self.0.state.load(Acquire)
    }

    fn ask(&self, signal: Signal) -> Result<(), Error> {
        // Pairs with the Acquire in `freeze_if_asked`: a thread that has not yet noticed its last
        // resumption takes this for it.
        match self.0.state.compare_exchange(RUNNING, ASKED, Release, Relaxed) {
            // SAFETY: the caller has the turn, and has not stopped it.
            Ok(_) => match unsafe { self.0.target.interrupt(signal.number(), self.id()) } {
                Ok(Some(context)) if !self.freeze(context) => {
                    self.0.target.resume(&self.0.state);
                    Ok(())
                }
                Err(error) if self.state() != EXITED => Err(error.into()),
                _ => Ok(()),
            },
            // It has exited, or the caller holds it already.
            Err(_) => Ok(()),
        }
    }

    /// Withdraws a request, or ends a suspension, unless a [`Suspended`] still stands for it.
    fn release(&self) {
        if self.0.depth.load(Relaxed) > 0 {
            return;
        }
        // Pairs with the Acquire in `freeze_if_asked`: our reads of the thread's signal frame and
        // stacks end before it overwrites them.
        let run_on = |state| (state != EXITED).then_some(RUNNING);
        if self.0.state.fetch_update(Release, Relaxed, run_on) == Ok(FROZEN) {
            self.0.target.resume(&self.0.state);
        }
    }

    /// Has the thread do whatever is due on it: soon, or here and now while it is suspended. It is not the caller.
    pub(super) fn serve(&self, signal: Signal) -> Result<(), Error> {
        if Target::SERVES_ITSELF {
            // SAFETY: it serves itself.
            return Ok(unsafe { self.0.target.interrupt(signal.number(), self.id()) }.map(drop)?);
        }
        let (_, suspended) = suspend_any(&[self], signal, Instant::now() + ATTEMPT)?;
        // SAFETY: it was frozen before it exited.
        signal.count(unsafe { &*self.0.listeners }.serve(None, suspended.context()));
        Ok(())
    }

    /// Takes `ASKED` to `FROZEN`, for a thread that has stopped with `context`, and says whether it has.
    fn freeze(&self, context: Context<'_>) -> bool {
        let ThreadState { state, stop, .. } = &*self.0;
        // Pairs with the Release in `ask`: the last suspender has finished with `stop`.
        if state.load(Acquire) != ASKED {
            return false;
        }
        // SAFETY: nobody reads it until the exchange, nor once the thread has gone on and the context has ended.
        unsafe {
            let context = mem::transmute::<Context<'_>, Context<'static>>(context);
            *stop.get() = Some(Stop { context, since: Instant::now() });
        }
        // Pairs with the Acquire in `state`: publishes `stop` and the thread's stacks.
        state.compare_exchange(ASKED, FROZEN, Release, Relaxed).is_ok()
    }

    /// Waits out a suspension, if one has been asked for. Gives whether it had. Only this thread
    /// calls it, from the signal handler that `context` belongs to.
    pub(super) fn freeze_if_asked(&self, context: Context<'_>) -> bool {
        let state = &self.0.state;
        if !self.freeze(context) {
            return false;
        }
        wake_suspender();
        // Pairs with the Releases in `release` and `ask`.
        while state.load(Acquire) == FROZEN {
            futex_wait(state, FROZEN, None);
        }
        true
    }

    pub(super) fn note_exit(&self) {
        if self.0.state.swap(EXITED, Relaxed) == ASKED {
            wake_suspender();
        }
    }
}

/// Asks all of `threads` to stop, once, and keeps the first that does. Gives its index. With more
/// threads than cores, asking one at a time would wait for a round of the scheduler each time.
pub(crate) fn suspend_any<'a>(
    threads: &[&'a Thread],
    signal: Signal,
    deadline: Instant,
) -> Result<(usize, Suspended<'a>), Error> {
    signal.ensure_installed()?;
    let turn = Turn::take(deadline).ok_or(Error::Unanswered)?;
    // One that has stopped at once spares the rest.
    let last = threads.iter().find_map(|thread| match thread.ask(signal) {
        Ok(()) => (thread.state() == FROZEN).then_some(Ok(())),
        failure => Some(failure),
    });
    let first = (last.unwrap_or(Ok(())))
        .and_then(|()| await_first(threads, deadline))
        .inspect(|&index| _ = threads[index].0.depth.fetch_add(1, Relaxed));
    threads.iter().for_each(|thread| thread.release());
    first.map(|index| (index, Suspended { thread: threads[index], _turn: turn }))
}

fn await_first(threads: &[&Thread], deadline: Instant) -> Result<usize, Error> {
    loop {
        // Pairs with the Release in `wake_suspender`: an answer is either seen below or ends the
        // wait.
        let answers = ANSWERS.load(Acquire);
        if let Some(index) = threads.iter().position(|thread| thread.state() == FROZEN) {
            return Ok(index);
        }
        if threads.iter().all(|thread| thread.state() == EXITED) {
            return Err(Error::Exited);
        }
        let left = deadline.checked_duration_since(Instant::now()).ok_or(Error::Unanswered)?;
        futex_wait(&ANSWERS, answers, Some(left));
    }
}

fn wake_suspender() {
    // Pairs with the Acquire in `await_first`.
    ANSWERS.fetch_add(1, Release);
    futex_wake(&ANSWERS);
}

/// A thread that is stopped. Dropping the last of these resumes it.
#[derive(Debug)]
#[must_use = "dropping this resumes the thread"]
pub struct Suspended<'a> {
    thread: &'a Thread,
    /// Given up only after the thread is resumed.
    _turn: Turn,
}

impl Suspended<'_> {
    /// The registers with which the thread stopped.
    pub fn context(&self) -> Context<'_> {
        self.stop().context
    }

    /// When it stopped.
    pub(crate) fn since(&self) -> Instant {
        self.stop().since
    }

    fn stop(&self) -> &Stop<'_> {
        // SAFETY: while `self` lives, the thread stays frozen, and nobody writes this.
        unsafe { &*self.thread.0.stop.get() }.as_ref().expect("a frozen thread has stopped")
    }
}

impl Drop for Suspended<'_> {
    fn drop(&mut self) {
        self.thread.0.depth.fetch_sub(1, Relaxed);
        self.thread.release();
    }
}
