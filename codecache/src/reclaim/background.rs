//! Cycles on a thread of their own.

use super::core::Core;
use crate::error::Error;
use crate::sys::Worker;
use stackwalk::internal::undisturbed;
use stackwalk::sync::plain::{Condvar, Mutex, MutexGuard, wait_for};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// How long the thread waits before it tries leftovers again. The pause doubles with each try.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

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

    /// Waits for a request, for at most `pause`, and says whether one came. Gives `None` if `stop` is set first.
    fn next(&self, stop: &AtomicBool, pause: Duration) -> Option<bool> {
        let (mut state, began) = (self.state.lock(), Instant::now());
        // Relaxed: `stop` is set under the lock.
        while !state.wanted
            && !stop.load(Relaxed)
            && let Some(left) = pause.checked_sub(began.elapsed())
        {
            state = wait_for(&self.changed, state, left);
        }
        (!stop.load(Relaxed)).then(|| std::mem::take(&mut state.wanted))
    }
}

fn run_cycles(core: &Core, stop: &AtomicBool) {
    let has_leftovers = || core.has_leftovers(&core.store.ledger.lock());
    let mut pause = FIRST_PAUSE;
    while let Some(is_requested) =
        core.demand.next(stop, if has_leftovers() { pause } else { Duration::MAX })
    {
        pause = if is_requested { FIRST_PAUSE } else { LONGEST_PAUSE.min(2 * pause) };
        if is_requested || has_leftovers() {
            // A failed cycle is counted, a panic has been printed, and neither has a caller.
            let _ = catch_unwind(AssertUnwindSafe(|| core.reclaim_at_leisure()));
        }
    }
}

/// A thread that runs a cycle whenever one is [due](crate::Config::threshold). While as much retired code is left,
/// because a cycle failed or found it in use, it tries again after pauses that grow to ten seconds. Dropping this waits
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
        let thread = Worker::spawn("reclaimer", move || run_cycles(&shared, &stopped));
        let thread = thread.map_err(Error::os("pthread_create"))?;
        core.demand.state.lock().threads += 1;
        // One may have become due before there was a thread to ask.
        core.retiring(|_| ());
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
        undisturbed(|| stackwalk::blocking(|| self.thread.join()));
        // A request that it did not get to goes to whoever is left.
        shared.retiring(|_| ());
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn request_that_no_thread_can_serve_is_not_remembered() {
        let demand = Demand::default();
        assert!(!demand.request() && !demand.freeze().wanted);
    }
}
