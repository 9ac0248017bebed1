//! The visitor through which both reclaimers mark.

use super::summaries::{Changes, Summaries};
use crate::body::Location;
use crate::checking::StackCheck;
use crate::ledger::{Use, UseKind};
use crate::store::{PointerMarker, Store};
use stackwalk::internal::Visitor;
use stackwalk::sync::Mutex;
use stackwalk::{CodeAddr, Frame, ReturnAddr, StackId, StackInfo, StackState};
use std::io::Write;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// What the markers of one walk share.
pub(crate) struct Marking<'a> {
    store: &'a Store,
    /// Absent when the world is stopped: every stack then counts for this cycle alone.
    summaries: Option<&'a Mutex<Summaries>>,
    pointers: Option<&'a dyn PointerMarker>,
    /// Relaxed: it is read once the markers have gone.
    stacks_walked: AtomicUsize,
}

/// One thread's marking, which is complete only once this is dropped.
pub(crate) struct Marker<'a> {
    marking: &'a Marking<'a>,
    /// Those of the last stack, which had these frames. Its neighbours tend to be alike.
    bodies: Vec<Use>,
    frames: Vec<Frame>,
    /// What a frame of that stack counted as, if it was at a declared site.
    at_a_site: UseKind,
    last_marked: Vec<Use>,
    changes: Changes,
    pointers: Vec<usize>,
    stacks_walked: usize,
}

impl<'a> Marking<'a> {
    /// Made after the walk's options, so that it knows of every feature that they do.
    pub(crate) fn new(store: &'a Store, summaries: Option<&'a Mutex<Summaries>>) -> Self {
        let pointers = store.features.used().find_map(|it| it.pointer_marker());
        Self { store, summaries, pointers, stacks_walked: AtomicUsize::new(0) }
    }

    pub(crate) fn marker(&self) -> Marker<'_> {
        let (bodies, frames, last_marked, changes) = Default::default();
        Marker {
            marking: self,
            bodies,
            frames,
            at_a_site: UseKind::Runs,
            last_marked,
            changes,
            pointers: Vec::new(),
            stacks_walked: 0,
        }
    }

    pub(crate) fn stacks_walked(self) -> usize {
        self.stacks_walked.into_inner()
    }
}

impl Marker<'_> {
    /// A body found here stays in the index until this same cycle frees it, so its slot is stable. And the
    /// frames are all older than the walk, so a body that is published meanwhile is none of theirs.
    fn find_bodies(&mut self, stack: &StackInfo, frames: &[Frame]) {
        let index = &self.marking.store.index;
        let at_a_site = match stack.state {
            _ if !stack.divertible => UseKind::Runs,
            _ if stack.diverts_itself => UseKind::LandsOnWaking,
            StackState::Parked => UseKind::Lands,
            _ => UseKind::Runs,
        };
        if self.at_a_site == at_a_site && self.frames == frames {
            return;
        }
        self.at_a_site = at_a_site;
        frames.clone_into(&mut self.frames);
        self.bodies.clear();
        let mut check = StackCheck::new(self.marking.store, stack.id);
        for &frame in frames {
            let found = match (frame.code().and_then(|pc| index.lookup_inside(pc)), frame) {
                (Some(Location { body, start, .. }), Frame::Return(addr))
                    if at_a_site != UseKind::Runs =>
                {
                    // SAFETY: only this cycle could free the body.
                    let sites =
                        unsafe { index.sites(body.slot) }.filter(|sites| sites.body == body);
                    let can_land = sites.is_some_and(|it| it.can_land(addr.0 - start.0));
                    Use { body: body.slot, kind: if can_land { at_a_site } else { UseKind::Runs } }
                }
                (Some(found), _) => Use { body: found.body.slot, kind: UseKind::Runs },
                (None, Frame::Return(addr)) => invalid_return_address(addr, stack),
                (None, Frame::Unanchored { .. }) => {
                    // SAFETY: only this cycle could free a body.
                    let Some(found) = (unsafe { check.confirm(frame) }) else { continue };
                    Use { body: found.body.slot, kind: UseKind::Runs }
                }
                (None, _) => continue,
            };
            if self.bodies.last() != Some(&found) {
                self.bodies.push(found);
            }
        }
        self.bodies.sort_unstable();
        self.bodies.dedup();
    }

    #[inline(never)]
    fn pass_on_pointers(&mut self, to: &dyn PointerMarker, stack: &StackInfo, frames: &[Frame]) {
        let (store, own) = (self.marking.store, self.marking.store.memory.range());
        // The first address of the cache's memory may be one past the end of another's.
        let is_outside = |word: &CodeAddr| *word <= own.start || own.end <= *word;
        self.pointers.clear();
        self.pointers
            .extend(frames.iter().filter_map(|it| it.code()).filter(is_outside).map(|it| it.0));
        self.pointers.sort_unstable();
        self.pointers.dedup();
        match self.marking.summaries {
            Some(_) if stack.state == StackState::Parked => {
                to.summarise(store, stack.id, &self.pointers)
            }
            _ => to.mark(store, stack.id, &self.pointers),
        }
    }

    fn mark_for_this_cycle(&mut self) {
        if !self.bodies.is_empty() && self.bodies != self.last_marked {
            let mut ledger = self.marking.store.ledger.lock();
            for &Use { body, kind } in &self.bodies {
                if kind == UseKind::Runs {
                    ledger.mark_used(body)
                } else {
                    ledger.mark_parked(body)
                }
            }
            self.last_marked.clone_from(&self.bodies);
        }
    }

    fn apply_changes(&mut self) {
        if let Some(summaries) = self.marking.summaries.filter(|_| !self.changes.is_empty()) {
            summaries.lock().apply(&mut self.changes, &self.marking.store.ledger);
        }
    }
}

impl Visitor for Marker<'_> {
    fn stack(&mut self, stack: &StackInfo, frames: &[Frame]) -> ControlFlow<()> {
        self.stacks_walked += 1;
        stack.unseen_since.inspect(|&date| self.marking.store.ledger.lock().note_unseen_call(date));
        self.find_bodies(stack, frames);
        self.marking.pointers.inspect(|&to| self.pass_on_pointers(to, stack, frames));
        match self.marking.summaries {
            Some(_) if stack.state == StackState::Parked => {
                self.changes.set(stack.id, &self.bodies)
            }
            // A stack on a carrier is still changing, so it gets no summary (rule 3).
            Some(_) => {
                self.changes.set(stack.id, &[]);
                self.mark_for_this_cycle();
            }
            None => self.mark_for_this_cycle(),
        }
        if self.changes.is_full() {
            self.apply_changes();
        }
        ControlFlow::Continue(())
    }

    fn superseded(&mut self, current: StackId) {
        if self.marking.summaries.is_some() {
            self.marking.pointers.inspect(|it| it.supersede(self.marking.store, current));
            self.changes.remove_superseded(current);
            if self.changes.is_full() {
                self.apply_changes();
            }
        }
    }
}

impl Drop for Marker<'_> {
    fn drop(&mut self) {
        self.apply_changes();
        self.marking.stacks_walked.fetch_add(self.stacks_walked, Relaxed);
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

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::{CodeCache, Config};

    #[test]
    fn parked_stack_gets_its_summary_after_a_mounted_one_with_the_same_frames() {
        let cache = CodeCache::new(Config::default()).unwrap();
        let (entry, region) = (cache.entry::<()>(), cache.reserve(16, 16).unwrap());
        let frames = [Frame::Word(region.address())];
        // SAFETY: it is never called.
        unsafe { cache.publish(&entry, region) }.unwrap();
        let mut stacks = Vec::new();
        let list = |stack: &StackInfo, _: &[Frame]| {
            stacks.push(*stack);
            ControlFlow::Continue(())
        };
        let walk = |_| cache.registry().walk_all_stack_frames(&cache.walk_options(), list);
        cache.attach(walk).unwrap().unwrap();

        let summaries = Mutex::default();
        let marking = Marking::new(&cache.core.store, Some(&summaries));
        let mut marker = marking.marker();
        for state in [StackState::Mounting, StackState::Parked] {
            stacks[0].state = state;
            assert!(marker.stack(&stacks[0], &frames).is_continue());
        }
        drop(marker);
        assert_eq!(summaries.lock().len(), 1);
    }
}
