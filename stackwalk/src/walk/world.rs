//! A walk during which the carriers stay stopped.

use super::stages::Walk;
use super::visit::WalkOptions;
use crate::error::Error;
use crate::id::StackId;
use crate::registry::refusing_walks;
use crate::registry::{Registry, StackInfo};
use crate::stack::Claim;
use crate::thread::blocking_undisturbed;
use crate::unwind::Frame;
use std::collections::HashMap;
use std::ops::ControlFlow;

/// Proof that the world is stopped.
#[derive(Debug)]
pub struct World {
    walk: Walk,
    /// The stacks on the chains of the carriers that have stopped, and whether each can have frames.
    held: HashMap<StackId, bool>,
    frames: Vec<Frame>,
}

impl Registry {
    /// Stops every carrier at its next safepoint, runs `inspect`, and lets them go on.
    ///
    /// A carrier that had to be interrupted runs on in its foreign code, and stops when it next
    /// reaches a safepoint. `inspect` cannot start a walk, and must not wait for a lock that a
    /// carrier may hold at a safepoint or while it leaves a blocked region.
    pub fn stop_the_world<R>(
        &self,
        options: &WalkOptions,
        inspect: impl FnOnce(&mut World) -> R,
    ) -> Result<R, Error> {
        blocking_undisturbed(|| {
            let mut walk = Walk::of_all(self, options, true)?;
            let _finished = walk.handshake(None)?;
            let held = HashMap::from_iter(self.shared.carriers.stopped_stacks());
            let mut world = World { walk, held, frames: Vec::new() };
            Ok(refusing_walks(self, || inspect(&mut world)))
        })
    }
}

impl World {
    /// As [`Registry::walk_all_stack_frames`]. A second call visits only what the first did not.
    #[doc(alias = "walkAllStackFrames")]
    pub fn walk_all_stack_frames(
        &mut self,
        mut visitor: impl FnMut(&StackInfo, &[Frame]) -> ControlFlow<()>,
    ) {
        let _progress =
            self.walk.advance(None, &mut visitor).expect("every carrier has answered already");
    }

    /// The frames of one stack, youngest first, read afresh and with no reliance on the registry's
    /// own enumeration. A stack that has ended has none. Gives `None` if the stack is on a carrier
    /// that was interrupted rather than stopped.
    pub fn frames(&mut self, id: StackId) -> Option<&[Frame]> {
        self.frames.clear();
        let stacks = &self.walk.opening.registry.shared.stacks;
        if id.slot() >= stacks.len() {
            return Some(&[]);
        }
        let slot = stacks.slot(id.slot());
        let claim = slot.claim(|| ());
        let readable = match &claim {
            Claim::Won(claim) => claim.word.id() == id && claim.word.has_frames(),
            Claim::Mounted(current) if *current != id => false,
            Claim::Mounted(_) => *self.held.get(&id)?,
        };
        if readable && matches!(claim, Claim::Won(_)) {
            // SAFETY: the stack is parked, and we hold its claim.
            self.walk.opening.registry.editor().map(|it| unsafe { it.edit_parked(slot) });
        }
        if readable {
            // SAFETY: the stack is claimed, or on a carrier that stays blocked while `self` lives.
            unsafe { self.walk.opening.search.collect(slot, &mut self.frames) };
        }
        Some(&self.frames)
    }
}
