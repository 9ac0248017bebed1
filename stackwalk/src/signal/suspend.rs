//! Stopping another thread at whatever instruction it has reached.

use super::{Context, Error, Signal};
use crate::sys::{self, Suspension, ThreadHandle, Turn};
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long one request stands. Then other suspenders get a turn, and the signal is sent again in
/// case it merged with a foreign one.
pub(crate) const ATTEMPT: Duration = Duration::from_millis(2);

/// A thread that others can suspend. The handle may outlive it.
#[derive(Clone, Debug)]
pub struct Thread(pub(super) Arc<ThreadHandle>);

impl Thread {
    /// The calling thread.
    pub fn current() -> Result<Thread, Error> {
        Ok(Thread(Arc::new(ThreadHandle::of_caller()?)))
    }

    /// The name that the system has for the thread, as debuggers show it.
    pub fn name(&self) -> String {
        sys::keeping_errno(|| sys::thread_name(self.id()))
    }

    /// The kernel's id of the thread.
    pub fn id(&self) -> i32 {
        self.0.id()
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
        sys::keeping_errno(|| {
            loop {
                match suspend_any(&[self], signal, deadline.min(Instant::now() + ATTEMPT)) {
                    Err(Error::Unanswered) if self.0.has_exited() => return Err(Error::Exited),
                    Err(Error::Unanswered) if Instant::now() < deadline => {}
                    outcome => return outcome.map(|(_, suspended)| suspended),
                }
            }
        })
    }

    pub(crate) fn is_caller(&self) -> bool {
        self.id() == sys::thread_id()
    }
}

/// Asks all of `threads` to stop, once, and keeps the first that does. Gives its index. With more
/// threads than cores, asking one at a time would wait for a round of the scheduler each time.
///
/// For one thread it does not allocate, so the caller may be holding others.
pub(crate) fn suspend_any<'a>(
    threads: &[&'a Thread],
    signal: Signal,
    deadline: Instant,
) -> Result<(usize, Suspended<'a>), Error> {
    signal.0.install()?;
    let mut others = Vec::with_capacity(threads.len().saturating_sub(1));
    let turn = Turn::take(deadline).ok_or(Error::Unanswered)?;
    let mut last: Option<(usize, Suspension)> = None;
    let has_stopped = |(_, asked): &(usize, Suspension)| asked.stopped().is_some();
    let mut ask_all = || {
        // One that has stopped at once spares the rest.
        for (index, thread) in threads.iter().enumerate() {
            if !last.as_ref().is_some_and(has_stopped)
                && let Some(asked) = Suspension::ask(&turn, &thread.0, signal.0)?
            {
                others.extend(last.replace((index, asked)));
            }
        }
        last.as_ref().ok_or(Error::Exited)?;
        Suspension::await_stops(deadline, || others.iter().chain(&last).any(has_stopped));
        let first = others.extract_if(.., |it| has_stopped(it)).next();
        first.or_else(|| last.take_if(|it| has_stopped(it))).ok_or(Error::Unanswered)
    };
    let first = ask_all();
    others.clear();
    let (index, suspension) = first?;
    Ok((index, Suspended { suspension, _turn: turn, _memory: others, _thread: PhantomData }))
}

/// A thread that is stopped. Dropping the last of these resumes it.
#[derive(Debug)]
#[must_use = "dropping this resumes the thread"]
pub struct Suspended<'a> {
    suspension: Suspension,
    /// These are given up only after the thread is resumed (rule 11).
    _turn: Turn,
    _memory: Vec<(usize, Suspension)>,
    _thread: PhantomData<&'a Thread>,
}

impl Suspended<'_> {
    /// The registers with which the thread stopped.
    pub fn context(&self) -> Context<'_> {
        self.suspension.stopped().expect("it has stopped").context
    }

    /// When it stopped.
    pub(crate) fn since(&self) -> Instant {
        self.suspension.stopped().expect("it has stopped").since
    }
}
