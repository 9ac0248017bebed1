//! A cycle that marks in a collector's scan.

use super::core::Core;
use super::cycle::Cycle;
use super::marker::Marking;
use crate::config::Reclaimer;
use crate::error::Error;
use crate::observer::PhaseKind;
use stackwalk::roots::{Collector, Revisit, Scan, ScanOptions};
use std::time::Instant;

impl Core {
    #[inline]
    pub(crate) fn reclaim_during<R>(
        &self,
        collector: &Collector,
        options: &ScanOptions,
        collect: impl FnOnce(&Scan<'_>) -> R,
    ) -> Result<(R, Cycle), Error> {
        let (store, reclaimer) = (&self.store, self.store.config.reclaimer);
        self.with_no_cycle_open(|run, state| {
            if reclaimer == Reclaimer::Off {
                let scan = collector.scan(options)?;
                return Ok((store.registry.refusing_walks(|| collect(&scan)), Cycle::default()));
            }
            let (mut began, mut cycle, mut options) =
                (Instant::now(), run.begin()?, options.clone());
            let summaries = (reclaimer == Reclaimer::Concurrent).then_some(&state.summaries);
            options.all |= summaries.is_none();
            let marking = Marking::new(store, summaries);
            let mut marker = marking.marker();
            let scan = collector
                .scan_with(&options, (&mut state.dirty_stacks, run.walk_options()), &mut marker)
                .inspect_err(|_| store.ledger.lock().fail_cycle())?;
            let answered = Instant::now();
            let result = store.registry.refusing_walks(|| collect(&scan));
            // The cycle needs whatever the collector has left.
            scan.visit(|_, _| Revisit::NextTime);
            drop(scan);
            drop(marker);

            cycle.tally.stacks_walked = marking.stacks_walked();
            run.end_marking(&mut cycle);
            run.end_phase(cycle.number, PhaseKind::Handshake, &mut began, answered);
            run.end_phase(cycle.number, PhaseKind::Mark, &mut began, Instant::now());
            state.open = Some(cycle);
            Ok((result, run.advance_to_the_end(state)?))
        })
    }
}
