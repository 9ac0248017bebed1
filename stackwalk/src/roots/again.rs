//! Reading a stack outside the pass: on demand, or for a second time. That changes nothing in what later scans visit.

use super::scan::{Revisit, Scan};
use crate::id::StackId;
use crate::registry::{StackInfo, StackState};
use crate::stack::{Claim, Slot};
use crate::unwind::{Findings, Root};
use crate::walk::Part;
use std::collections::HashMap;

/// How many stacks a thread takes at a time, after a rewind.
const BATCH: usize = 512;

impl Scan<'_> {
    /// As [`visit`](Self::visit), for only the stacks that carriers have, or have mounted since the scan began. With
    /// [`visit_parked`](Self::visit_parked), a collector traces a fiber only if it finds that fiber reachable.
    /// A fiber that it has not visited must never run again, since its references were neither traced nor updated.
    ///
    /// While the carriers run, more such stacks come. So call it again once nothing else is left to trace, until it
    /// gives nothing new.
    pub fn visit_running(&self, mut visitor: impl FnMut(&StackInfo, &[Root])) {
        self.visiting(|| {
            let mut visitor = |stack: &StackInfo, roots: &[Root]| {
                visitor(stack, roots);
                Revisit::IfItRuns
            };
            let running = std::mem::take(&mut self.again.lock().running);
            self.visit_again(running, &mut visitor);
            self.visit_part(Part::of_reports(self.pass.clone()), &mut visitor);
        });
    }

    /// Gives `visitor` the roots of one parked stack, whether or not it has run, and says whether it did. It does not if
    /// the stack has ended, or if it is among those of [`visit_running`](Self::visit_running).
    ///
    /// While the carriers run, it also passes over one that [`visit`](Self::visit) has given. While they are stopped,
    /// it may be called for a stack any number of times.
    pub fn visit_parked(&self, stack: StackId, visitor: impl FnOnce(&[Root])) -> bool {
        let is_as_it_was = |slot: &Slot| self.is_stopped() || slot.seen() < self.pass.opening.epoch;
        self.visiting(|| {
            self.read(stack, false, is_as_it_was).map(|it| visitor(&it.roots)).is_some()
        })
    }

    /// Has the next visits give each stack again that has been given so far, with its roots as they are now. It is for
    /// a collector that marks, and then comes back to update. No visit may be under way.
    ///
    /// # Panics
    /// Unless the carriers are [stopped](super::ScanOptions::stop).
    pub fn rewind(&self) {
        assert!(self.is_stopped(), "a scan can be rewound only while the carriers are stopped");
        let (shared, epoch) = (&self.registry().shared, self.pass.opening.epoch);
        let was_given = |slot: &Slot| match slot.claim(|| ()) {
            Claim::Won(claim) if claim.word.has_frames() && slot.seen() == epoch => {
                Some(StackInfo::new(claim.word.id(), StackState::Parked, None, 0))
            }
            _ => None,
        };
        let mut again = self.again.lock();
        again.parked =
            (0..shared.stacks.len()).filter_map(|it| was_given(shared.stacks.slot(it))).collect();
        // One whose carrier is idle has no frames, and may go at any time.
        let held = HashMap::<_, _>::from_iter(shared.carriers.stopped_stacks());
        let is_held = |stack: &&StackInfo| held.get(&stack.id) == Some(&true);
        again.running = again.given_running.iter().filter(is_held).copied().collect();
    }

    /// Gives all that a rewind has left.
    pub(super) fn visit_rewound(&self, visitor: &mut impl FnMut(&StackInfo, &[Root]) -> Revisit) {
        loop {
            let batch = {
                let Again { running, parked, .. } = &mut *self.again.lock();
                let from = if parked.is_empty() { running } else { parked };
                from.split_off(from.len().saturating_sub(BATCH))
            };
            if batch.is_empty() {
                return;
            }
            self.visit_again(batch, visitor);
        }
    }

    fn visit_again(
        &self,
        stacks: Vec<StackInfo>,
        visitor: &mut impl FnMut(&StackInfo, &[Root]) -> Revisit,
    ) {
        for stack in stacks {
            let Some(found) = self.read(stack.id, true, |_| true) else { continue };
            if visitor(&stack, &found.roots) == Revisit::NextTime
                && stack.state == StackState::Parked
            {
                self.pass.want_again(stack.id);
            }
        }
    }

    /// With `is_held`, a mounted stack is one of a carrier that this scan has stopped, and that is not idle.
    fn read(
        &self,
        id: StackId,
        is_held: bool,
        is_wanted: impl FnOnce(&Slot) -> bool,
    ) -> Option<Findings> {
        let (registry, mut found) = (self.registry(), Findings::default());
        let stacks = &registry.shared.stacks;
        let slot = (id.slot() < stacks.len()).then(|| stacks.slot(id.slot()))?;
        let claim = slot.claim(|| ());
        let _keeps_stopped = match &claim {
            Claim::Won(claim)
                if claim.word.id() == id && claim.word.has_frames() && is_wanted(slot) =>
            {
                // SAFETY: the stack is parked, and we hold its claim.
                registry.editor().map(|it| unsafe { it.edit_parked(slot) });
                None
            }
            Claim::Mounted(current) if *current == id && is_held => Some(self.keep_stopped()?),
            _ => return None,
        };
        // SAFETY: it is claimed, or on a carrier that stays blocked while the world is stopped.
        unsafe { self.pass.opening.search.examine(slot, &mut found) };
        Some(found)
    }
}

/// The stacks that a scan is to give a second time.
#[derive(Default)]
pub(super) struct Again {
    /// Those that it has given as a carrier's. The parked ones are found by their stamps.
    pub(super) given_running: Vec<StackInfo>,
    running: Vec<StackInfo>,
    parked: Vec<StackInfo>,
}
