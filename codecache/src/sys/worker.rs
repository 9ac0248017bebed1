//! A thread of ours, which its owner can stop from anywhere: also in a DLL's destructor, or in a forked child.

use super::{CAN_JOIN, spawning, thread_id};
use stackwalk::internal::{have_other_threads_been_killed, settle_in, tsan};
use stackwalk::sync::{forks, plain::Mutex};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread::{Builder, JoinHandle, Thread};
use std::{fmt, io, mem};

pub(crate) struct Worker<R> {
    shared: Arc<Shared<R>>,
    thread: Thread,
    handle: Mutex<Option<JoinHandle<()>>>,
    /// The process that the thread is in.
    forks: u32,
}

struct Shared<R> {
    /// Locked for as long as the work runs.
    stage: Mutex<Stage<R>>,
    /// The thread that has run it. Relaxed: each thread looks only for itself.
    runner: AtomicU32,
}

enum Stage<R> {
    Unstarted(Box<dyn FnOnce() -> R + Send>),
    Over(Option<R>),
}

impl<R> Shared<R> {
    /// Runs the work, or waits for the thread that has begun to, and lends its result.
    fn run<T>(&self, then: impl FnOnce(&mut Option<R>) -> T) -> T {
        let mut stage = self.stage.lock();
        let mut result = match mem::replace(&mut *stage, Stage::Over(None)) {
            Stage::Unstarted(work) => {
                self.runner.store(thread_id(), Relaxed);
                Some(work())
            }
            Stage::Over(result) => result,
        };
        let outcome = then(&mut result);
        self.runner.store(0, Relaxed);
        *stage = Stage::Over(result);
        outcome
    }
}

impl<R: Send + 'static> Worker<R> {
    pub(crate) fn spawn(name: &str, work: impl FnOnce() -> R + Send + 'static) -> io::Result<Self> {
        // The thread may outlive `join`, so this library must stay loaded.
        settle_in();
        let stage = Mutex::new(Stage::Unstarted(Box::new(work)));
        let shared = Arc::new(Shared { stage, runner: AtomicU32::new(0) });
        let theirs = shared.clone();
        let run = move || {
            let _ours = tsan::InLibrary::managing();
            theirs.run(|_| ());
            drop(theirs);
        };
        let handle = spawning(|| Builder::new().name(name.into()).spawn(run))?;
        let thread = handle.thread().clone();
        Ok(Self { shared, thread, handle: Mutex::new(Some(handle)), forks: forks() })
    }
}

impl<R> Worker<R> {
    /// Whether a fork or the end of the process has taken the thread away, with whatever locks it held.
    pub(crate) fn is_lost(&self) -> bool {
        self.forks != forks() || have_other_threads_been_killed()
    }

    /// Unparks the thread, and waits until its work has returned and been dropped. The caller has told that work to end,
    /// and runs it itself if the thread cannot start. Gives the result once, unless the thread is lost or is the caller.
    pub(crate) fn join(&self) -> Option<R> {
        if self.is_lost() || self.shared.runner.load(Relaxed) == thread_id() {
            return None;
        }
        self.thread.unpark();
        if let Some(handle) = self.handle.lock().take().filter(|_| CAN_JOIN) {
            let _panic_has_been_printed = handle.join();
        }
        self.shared.run(Option::take)
    }
}

impl<R> Drop for Worker<R> {
    fn drop(&mut self) {
        if self.is_lost() {
            // There is no thread to detach, and its name may have gone to another.
            mem::forget(mem::take(&mut self.handle));
        }
    }
}

impl<R> fmt::Debug for Worker<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.thread.fmt(f)
    }
}
