//! Stopping another thread at whatever instruction it has reached.
//!
//! ```text
//!          suspender                thread, in its handler
//!   RUNNING ───────▶ ASKED ───────────────────────────────▶ FROZEN
//!      ▲ ◀─────────────┘ suspender, giving up                 │
//!      └──────────────────────────────────────────────────────┘ suspender
//! ```
//!
//! The thread's exit turns `RUNNING` or `ASKED` into `EXITED`.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize};
use std::time::{Duration, Instant};

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

use super::{Context, Error, Signal, registration};

const RUNNING: u32 = 0;
const ASKED: u32 = 1;
const FROZEN: u32 = 2;
const EXITED: u32 = 3;

/// Held from asking a thread to stop until it is resumed. Two threads that stopped each other would
/// both wait for ever; with one suspender in the process at a time, a suspender is never frozen.
static SUSPENDER: ReentrantMutex<()> = ReentrantMutex::new(());

/// How long one request stands. Then other suspenders get a turn, and the signal is sent again in
/// case it merged with a foreign one or found the thread changing its registrations.
const ATTEMPT: Duration = Duration::from_millis(5);

/// A thread that others can suspend. The handle may outlive it.
#[derive(Clone, Debug)]
pub struct Thread(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    id: libc::pid_t,
    state: AtomicU32,
    /// The thread's signal frame, while it is `FROZEN`.
    frame: AtomicPtr<libc::ucontext_t>,
    /// How many [`Suspended`] exist. Guarded by [`SUSPENDER`].
    depth: AtomicUsize,
}

impl Thread {
    /// The calling thread. Fails only among the last destructors of a thread that is exiting.
    pub fn current() -> Result<Thread, Error> {
        registration::current_thread()
    }

    pub(super) fn describe_caller() -> Thread {
        let (state, frame, depth) = (RUNNING.into(), AtomicPtr::default(), 0.into());
        Thread(Arc::new(Shared { id: caller_id(), state, frame, depth }))
    }

    /// The kernel's id of the thread.
    pub fn id(&self) -> i32 {
        self.0.id
    }

    /// Stops the thread until the result is dropped. Suspensions nest, and a caller may hold those
    /// of several threads; any other caller in the process waits until it holds none.
    ///
    /// The thread may be stopped inside the allocator or holding any lock. Until it is resumed,
    /// allocating, locking or printing can deadlock.
    pub fn suspend(&self, signal: Signal, deadline: Instant) -> Result<Suspended<'_>, Error> {
        if self.0.state.load(Relaxed) != EXITED && self.id() == caller_id() {
            return Err(Error::OwnThread);
        }
        loop {
            let turn = SUSPENDER.try_lock_until(deadline).ok_or(Error::Unanswered)?;
            let give_up = deadline.min(Instant::now() + ATTEMPT);
            if self.0.depth.load(Relaxed) > 0 || self.ask(signal, give_up)? {
                self.0.depth.fetch_add(1, Relaxed);
                return Ok(Suspended { thread: &self.0, _turn: turn });
            }
            ReentrantMutexGuard::unlock_fair(turn);
            if Instant::now() >= deadline {
                return Err(Error::Unanswered);
            }
        }
    }

    /// Gives whether the thread froze. If not, the request has been withdrawn.
    fn ask(&self, signal: Signal, give_up: Instant) -> Result<bool, Error> {
        let state = &self.0.state;
        // Pairs with the Acquire in `freeze_if_asked`: a thread that has not yet noticed its last
        // resumption takes this for it.
        state.compare_exchange(RUNNING, ASKED, Release, Relaxed).map_err(|_| Error::Exited)?;
        let sent = signal.send(self.id());
        while sent.is_ok()
            && state.load(Relaxed) == ASKED
            && let Some(left) = give_up.checked_duration_since(Instant::now())
        {
            futex_wait(state, ASKED, Some(left));
        }
        // Pairs with the Release in `freeze_if_asked`: we see all that the thread wrote before.
        match state.compare_exchange(ASKED, RUNNING, Acquire, Acquire) {
            Ok(_) => sent.map(|()| false),
            Err(FROZEN) => Ok(true),
            Err(_) => Err(Error::Exited),
        }
    }

    /// Waits out a suspension, if one has been asked for. Gives whether it had.
    ///
    /// # Safety
    ///
    /// Only this thread may call it, from the signal handler whose third argument is `frame`.
    pub(super) unsafe fn freeze_if_asked(&self, frame: *const libc::ucontext_t) -> bool {
        let state = &self.0.state;
        self.0.frame.store(frame.cast_mut(), Relaxed);
        // Pairs with the Acquire in `ask`: publishes the frame and the thread's stacks.
        if state.compare_exchange(ASKED, FROZEN, Release, Relaxed).is_err() {
            return false;
        }
        futex_wake(state);
        // Pairs with the Release in `Suspended::drop`.
        while state.load(Acquire) == FROZEN {
            futex_wait(state, FROZEN, None);
        }
        true
    }

    pub(super) fn note_exit(&self) {
        self.0.state.store(EXITED, Relaxed);
        futex_wake(&self.0.state);
    }
}

/// A thread that is stopped. Dropping the last of these resumes it.
#[derive(Debug)]
#[must_use = "dropping this resumes the thread"]
pub struct Suspended<'a> {
    thread: &'a Shared,
    /// Released only after the thread is resumed, since unlocking may need a lock that it holds.
    _turn: ReentrantMutexGuard<'static, ()>,
}

impl Suspended<'_> {
    /// The registers with which the thread stopped.
    pub fn context(&self) -> Context<'_> {
        // SAFETY: the thread stays in the handler that stored this frame while `self` lives.
        unsafe { Context::new(self.thread.frame.load(Relaxed)) }
    }
}

impl Drop for Suspended<'_> {
    fn drop(&mut self) {
        if self.thread.depth.fetch_sub(1, Relaxed) == 1 {
            // Pairs with the Acquire in `freeze_if_asked`: our reads of the thread's frame and
            // stacks end before it overwrites them.
            self.thread.state.store(RUNNING, Release);
            futex_wake(&self.thread.state);
        }
    }
}

fn caller_id() -> libc::pid_t {
    // SAFETY: `gettid` takes no arguments and cannot fail.
    unsafe { libc::syscall(libc::SYS_gettid) as libc::pid_t }
}

/// Sleeps while `word` holds `value`. It may return early, so callers check again.
fn futex_wait(word: &AtomicU32, value: u32, timeout: Option<Duration>) {
    let timeout = timeout.map(super::timespec);
    let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
    let operation = libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the word and the timeout are valid for the whole call.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, timeout) };
}

fn futex_wake(word: &AtomicU32) {
    let operation = libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the word is valid for the whole call.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, i32::MAX) };
}
