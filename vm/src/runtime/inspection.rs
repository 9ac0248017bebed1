//! Exact walks, for dumps, reloads and invalidations.
//!
//! A signal would show a carrier in `spin` only conservatively: with stale words for frames, and
//! with no interpreted ones. That suits a cycle, but not a reader. So `spin`, which otherwise reaches
//! no safepoint, offers one while somebody inspects.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use stackwalk::{Carrier, WalkOptions};

use super::Machine;
use crate::program::Function;

/// A carrier that is merely short of CPU gets this long to answer before it is interrupted.
const PATIENCE: Duration = Duration::from_secs(2);

/// How many inspections are under way. Relaxed: it guards no data, and `spin` keeps looking.
#[derive(Default)]
pub(crate) struct Inspections(AtomicUsize);

impl Inspections {
    #[inline]
    pub(crate) fn answer(&self) {
        if self.0.load(Relaxed) > 0 {
            Carrier::current().into_iter().for_each(Carrier::safepoint);
        }
    }
}

impl Machine {
    /// Runs `walks`, which may walk the stacks with the options that it is given.
    pub(crate) fn inspect<R>(&self, walks: impl FnOnce(&WalkOptions) -> R) -> R {
        let options = self.walk_options(PATIENCE);
        self.inspections.0.fetch_add(1, Relaxed);
        let result = stackwalk::blocking(|| walks(&options));
        self.inspections.0.fetch_sub(1, Relaxed);
        result
    }

    /// Has every frame of every body of `function` go on in the interpreter.
    pub(crate) fn invalidate(&self, function: &Function) -> Result<(), codecache::Error> {
        function.entry.invalidate()?;
        // A carrier that cannot be reached keeps its frames until a later walk, and computes the same.
        self.inspect(|_| _ = self.code.cache.await_invalidations());
        Ok(())
    }
}
