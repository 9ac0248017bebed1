//! Cycles on a thread of their own.

use super::core::Core;
use crate::error::Error;
use crate::sys::Worker;
use stackwalk::sync::plain::{Condvar, Mutex, MutexGuard, wait_for};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// Whether a background cycle is wanted. It decides only when cycles run, so loom does not see it.
#[derive(Default)]
pub(crate) struct Demand {
    state: Mutex<DemandState>,
    changed: Condvar,
}

#[derive(Default)]
pub(crate) struct DemandState {
    wanted: bool,
    threads: usize,
}

impl Demand {
    /// Asks for a cycle, and says whether there is a thread to run it.
    pub(crate) fn request(&self) -> bool {
        let mut state = self.state.lock();
        if state.threads > 0 && !std::mem::replace(&mut state.wanted, true) {
            self.changed.notify_all();
        }
        state.threads > 0
    }

    pub(crate) fn freeze(&self) -> MutexGuard<'_, DemandState> {
        self.state.lock()
    }

    /// Waits for a request, and gives false if `stop` is set first.
    fn next(&self, stop: &AtomicBool) -> bool {
        let mut state = self.state.lock();
        // Relaxed: `stop` is set under the lock.
        while !state.wanted && !stop.load(Relaxed) {
            state = wait_for(&self.changed, state, std::time::Duration::MAX);
        }
        !stop.load(Relaxed) && std::mem::take(&mut state.wanted)
    }
}

/// A thread that runs a cycle whenever one is [due](crate::Config::threshold). Dropping this waits
/// for it to end.
#[derive(Debug)]
#[must_use = "the thread ends when this is dropped"]
pub struct Background {
    core: Arc<Core>,
    stop: Arc<AtomicBool>,
    thread: Worker<()>,
}

impl Background {
    pub(crate) fn start(core: &Arc<Core>) -> Result<Self, Error> {
        core.store.memory.ensure_not_forked()?;
        let stop = Arc::new(AtomicBool::new(false));
        let (shared, stopped) = (core.clone(), stop.clone());
        let thread = Worker::spawn("reclaimer", move || {
            while shared.demand.next(&stopped) {
                // A failed cycle is counted, a panic has been printed, and neither has a caller.
                let _ = catch_unwind(AssertUnwindSafe(|| shared.reclaim_at_leisure()));
            }
        });
        let thread = thread.map_err(Error::os("pthread_create"))?;
        core.demand.state.lock().threads += 1;
        Ok(Self { core: core.clone(), stop, thread })
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let shared = &self.core;
        if self.thread.is_lost() {
            return;
        }
        let mut state = shared.demand.state.lock();
        state.threads -= 1;
        self.stop.store(true, Relaxed);
        shared.demand.changed.notify_all();
        drop(state);
        // Its cycle may be waiting for this carrier (rule 7).
        stackwalk::blocking(|| self.thread.join());
    }
}
