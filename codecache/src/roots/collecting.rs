//! A cycle that marks in a collector's scan.

use crate::code::CodeCache;
use crate::config::Reclaimer;
use crate::error::Error;
use crate::reclaim::Cycle;
use stackwalk::WalkOptions;
use stackwalk::internal::{refusing_walks, scan_with};
use stackwalk::roots::{Collector, Revisit, Scan, ScanOptions};
use std::time::Instant;

impl CodeCache {
    /// Runs a whole cycle in the same walk as a [scan](Collector::scan), which it lends to `collect`. The caller counts
    /// as blocked, and the carriers go on before code is freed.
    ///
    /// The scan also has the stacks that only the cycle needs. Any that `collect` leaves come again in the next scan.
    /// The [`code_roots`](crate::Config::code_roots) hook has run before `collect` does, so code that this collection finds
    /// dead goes in the next cycle.
    ///
    /// # Errors
    /// As for [`reclaim`](Self::reclaim). `collect` has then not been called.
    ///
    /// # Panics
    /// If `collector` is of another registry.
    #[inline]
    pub fn reclaim_during<R>(
        &self,
        collector: &Collector,
        options: &ScanOptions,
        collect: impl FnOnce(&Scan<'_>) -> R,
    ) -> Result<(R, Cycle), Error> {
        let (store, mut options) = (&self.core.store, options.clone());
        options.all |= store.config.reclaimer == Reclaimer::StopTheWorld;
        if options.deadline == WalkOptions::INHERITED_DEADLINE {
            options.deadline = store.config.deadline;
        }
        self.core.with_no_cycle_open(|run, state| {
            if store.config.reclaimer == Reclaimer::Off {
                let scan = collector.scan(&options)?;
                return Ok((refusing_walks(&store.registry, || collect(&scan)), Cycle::default()));
            }
            run.reclaim_by(state, |dirty_stacks, frames, marker| {
                let scan = scan_with(collector, &options, (dirty_stacks, frames), marker)?;
                let answered = Instant::now();
                let result = refusing_walks(&store.registry, || collect(&scan));
                // The cycle needs whatever the collector has left.
                scan.visit(|_, _| Revisit::NextTime);
                Ok((result, answered))
            })
        })
    }
}
