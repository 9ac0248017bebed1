//! One thread's part of a pass: some of the slots, and then the carriers' reports.
//!
//! A stack that a part leaves to the barrier has been reported by then. So once every part has run to its end, every
//! report that matters has been taken by one of them.

use super::pass::{Changes, Opening, Pass};
use crate::id::StackId;
use crate::plant;
use crate::registry::{Report, StackInfo, StackState};
use crate::stack::{Claim, SLOTS_PER_SEGMENT, Slots};
use crate::sync::{Arc, scaled};
use crate::unwind::Findings;
use std::collections::VecDeque;
use std::mem;

/// A parked stack is rarely in the processor's cache, and each frame gives the address of the next.
/// So this many are prefetched at a time, the next to be visited among them.
const LOOKAHEAD: usize = scaled(4, 2);

/// Dropping it gives back what it has taken and not visited.
pub(crate) struct Part {
    pub(crate) pass: Arc<Pass>,
    prefetched: VecDeque<usize>,
    /// Absent once the pass has no more.
    segment: Option<Slots>,
    flagged: Option<usize>,
    changes: Changes,
    reports: Option<std::vec::IntoIter<Report>>,
    /// On the stack that was last visited.
    pub(crate) found: Findings,
}

/// What one step has come to.
pub(crate) enum Visit {
    Stack(StackInfo),
    /// Every stack that had this one's slot before it has ended.
    Superseded(StackId),
    Nothing,
}

impl Part {
    pub(crate) fn new(pass: Arc<Pass>) -> Self {
        Self {
            pass,
            prefetched: VecDeque::new(),
            segment: Some(Slots::default()),
            flagged: None,
            changes: Changes::default(),
            reports: None,
            found: Findings::default(),
        }
    }

    /// One that takes no slot.
    pub(crate) fn of_reports(pass: Arc<Pass>) -> Self {
        let mut part = Self::new(pass);
        part.take_reports();
        part
    }

    /// Deals with one slot or report, unless none is left.
    #[inline(always)]
    pub(crate) fn step(&mut self) -> Option<Visit> {
        self.found.frames.clear();
        self.found.roots.clear();
        if self.reports.is_none() {
            if let Some(index) = self.next_slot() {
                return Some(self.visit_slot(index));
            }
            self.take_reports();
        }
        let Report { stack, found } = self.reports.as_mut()?.next()?;
        self.found = found;
        Some(Visit::Stack(stack))
    }

    /// Says whether the pass's first user is to see the stack that was just visited next time too.
    #[inline]
    pub(crate) fn want_again(&mut self, stack: &StackInfo, is_wanted: bool) {
        // Any other stays dirty (rule 3).
        if stack.state == StackState::Parked {
            self.changes.wanted_again.set(stack.id.slot(), is_wanted);
        }
    }

    fn take_reports(&mut self) {
        self.reports = Some(self.pass.opening.registry.shared.carriers.take_reports().into_iter());
    }

    #[inline]
    fn next_slot(&mut self) -> Option<usize> {
        let Opening { registry, search, .. } = &*self.pass.opening;
        while self.prefetched.len() < LOOKAHEAD
            && let Some(segment) = &mut self.segment
        {
            let Some(index) = segment.next() else {
                self.segment = self.pass.take_segment(&mut self.flagged);
                continue;
            };
            let slot = registry.shared.stacks.slot(index);
            if let Claim::Won(claim) = slot.claim(|| ())
                && claim.word.has_frames()
            {
                // SAFETY: the stack is parked, and we hold its claim.
                unsafe { search.prefetch(slot) };
            }
            self.prefetched.push_back(index);
        }
        self.prefetched.pop_front().or_else(|| self.pass.take_left_over())
    }

    #[inline(always)]
    fn visit_slot(&mut self, index: usize) -> Visit {
        plant!(SkipUnmounted => return Visit::Nothing);
        plant!(ReadDirtySetEarly => if !crate::planted::was_dirty(index) { return Visit::Nothing });
        let (Opening { registry, search, epoch }, cleans) =
            (&*self.pass.opening, self.pass.cleans());
        let (stacks, segment) = (&registry.shared.stacks, index / SLOTS_PER_SEGMENT);
        if self.changes.segment != segment {
            self.pass
                .settle(mem::replace(&mut self.changes, Changes { segment, ..Changes::default() }));
        }
        // If it is not walked below, it has the flag.
        self.changes.visited.set(index, true);
        let (slot, mut divertible, mut diverts_itself) = (stacks.slot(index), false, false);
        let (id, walked) = match slot.claim(|| ()) {
            Claim::Mounted(id) => (id, false),
            Claim::Won(mut claim) => {
                let empty = !claim.word.has_frames();
                let walked = !empty && slot.seen() < *epoch;
                if walked {
                    // SAFETY: the stack is parked, and we hold its claim.
                    unsafe {
                        diverts_itself = registry.editor().is_some_and(|it| it.edit_parked(slot));
                        divertible = search.examine(slot, &mut self.found);
                    }
                    slot.first_sight(*epoch);
                }
                if cleans && (walked || empty) && claim.word.is_dirty() {
                    claim.mark_clean(stacks);
                    self.changes.cleaned.set(index, true);
                }
                (claim.word.id(), walked)
            }
        };
        if walked {
            plant!(ClearDirtyOutsideClaim => stacks.mark_clean(slot.own_word()));
            Visit::Stack(StackInfo {
                divertible,
                diverts_itself,
                ..StackInfo::new(id, StackState::Parked, None, 0)
            })
        } else if cleans {
            Visit::Superseded(id)
        } else {
            Visit::Nothing
        }
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        self.pass.settle(mem::take(&mut self.changes));
        self.pass
            .give_back(self.prefetched.drain(..).chain(self.segment.take().into_iter().flatten()));
        if let Some(reports) = self.reports.take().filter(|reports| reports.len() > 0) {
            let Opening { registry, epoch, .. } = &*self.pass.opening;
            registry.shared.carriers.deliver(*epoch, reports.collect());
        }
    }
}
