//! The visitor through which both reclaimers mark.

use super::summaries::Summaries;
use crate::body::Location;
use crate::store::Store;
use crate::table::Use;
use stackwalk::{Frame, ReturnAddr, StackId, StackInfo, StackState, Visitor};
use std::io::Write;
use std::ops::ControlFlow;

pub(crate) struct Marker<'a> {
    store: &'a Store,
    /// Absent when the world is stopped: every stack then counts for this cycle alone.
    summaries: Option<&'a mut Summaries>,
    bodies: Vec<Use>,
    last_marked: Vec<Use>,
    pub(crate) stacks_walked: usize,
}

impl<'a> Marker<'a> {
    pub(crate) fn new(store: &'a Store, summaries: Option<&'a mut Summaries>) -> Self {
        Self { store, summaries, bodies: Vec::new(), last_marked: Vec::new(), stacks_walked: 0 }
    }

    /// A body found here stays in the index until this same cycle frees it, so its slot is stable.
    fn find_bodies(&mut self, stack: &StackInfo, frames: &[Frame]) {
        let index = &self.store.index;
        let may_land = stack.divertible && stack.state == StackState::Parked;
        self.bodies.clear();
        for &frame in frames {
            let found = match (frame.code().and_then(|pc| index.lookup(pc)), frame) {
                (Some(Location { body, start, .. }), Frame::Return(addr)) if may_land => {
                    // SAFETY: only this cycle could free the body.
                    let sites =
                        unsafe { index.sites(body.slot) }.filter(|sites| sites.body == body);
                    Use {
                        body: body.slot,
                        can_land: sites.is_some_and(|it| it.can_land(addr.0 - start.0)),
                    }
                }
                (Some(found), _) => Use { body: found.body.slot, can_land: false },
                (None, Frame::Return(addr)) => invalid_return_address(addr, stack),
                (None, _) => continue,
            };
            if self.bodies.last() != Some(&found) {
                self.bodies.push(found);
            }
        }
        self.bodies.sort_unstable();
        self.bodies.dedup();
    }

    fn mark_for_this_cycle(&mut self) {
        if !self.bodies.is_empty() && self.bodies != self.last_marked {
            let mut ledger = self.store.ledger.lock();
            for &Use { body, can_land } in &self.bodies {
                if can_land { ledger.mark_parked(body) } else { ledger.mark_used(body) }
            }
            std::mem::swap(&mut self.bodies, &mut self.last_marked);
        }
    }
}

impl Visitor for Marker<'_> {
    fn stack(&mut self, stack: &StackInfo, frames: &[Frame]) -> ControlFlow<()> {
        self.stacks_walked += 1;
        self.find_bodies(stack, frames);
        match &mut self.summaries {
            Some(summaries) if stack.state == StackState::Parked => {
                summaries.set(stack.id, &self.bodies, &self.store.ledger);
            }
            // A stack on a carrier is still changing, so it gets no summary (rule 3).
            Some(summaries) => {
                summaries.remove(stack.id, &self.store.ledger);
                self.mark_for_this_cycle();
            }
            None => self.mark_for_this_cycle(),
        }
        ControlFlow::Continue(())
    }

    fn superseded(&mut self, current: StackId) {
        if let Some(summaries) = &mut self.summaries {
            summaries.remove_superseded(current, &self.store.ledger);
        }
    }
}

/// A frame will return into code that is gone. Nothing that the process does next can be trusted.
#[cold]
fn invalid_return_address(addr: ReturnAddr, stack: &StackInfo) -> ! {
    let what = format!("invalid JIT return address {addr} on {} ({:?})", stack.id, stack.state);
    if stackwalk::sync::IS_MODEL {
        panic!("{what}");
    }
    let _ = writeln!(std::io::stderr(), "codecache: {what}");
    std::process::abort()
}
