//! Why is a retired body still alive?

use crate::cache::CodeCache;
use crate::error::Error;
use crate::table::{BodyId, Life, Location};
use stackwalk::{Frame, StackInfo};
use std::collections::BTreeMap;
use std::ops::ControlFlow;

/// A retired body that has not been freed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Retained {
    /// The body.
    pub location: Location,
    /// What keeps it. If nothing does, the next cycle frees it. Only the first
    /// [`MAX_STACKS_LISTED`](Self::MAX_STACKS_LISTED) stacks are here.
    pub holders: Vec<Holder>,
    /// How many stacks hold it, listed or not.
    pub stacks: usize,
}

impl Retained {
    /// How many of a body's stacks are listed among its holders.
    pub const MAX_STACKS_LISTED: usize = 16;
}

/// Something that keeps a retired body alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Holder {
    /// A frame on a stack: the youngest, if that stack has several in the body.
    #[non_exhaustive]
    Stack {
        /// The stack.
        stack: StackInfo,
        /// The frame.
        frame: Frame,
        /// How many younger frames the walker found on that stack.
        younger: usize,
    },
    /// This many [`Pin`](crate::Pin)s.
    Pins(usize),
    /// A body that calls it directly. That one may be retired too.
    Caller(BodyId),
}

impl CodeCache {
    /// Every retired body that has not been freed, oldest first, with what keeps it. It walks all
    /// stacks afresh.
    ///
    /// It waits for a cycle that is under way, and finishes one that [slices](Self::advance) have left.
    pub fn retained(&self) -> Result<Vec<Retained>, Error> {
        // Blocked from the start, or the walk would find the addresses in our own frames (rule 13).
        self.shared.between_cycles(|| {
            let mut retained = self.retired_bodies();
            let mut seen = Vec::new();
            self.registry().walk_all_stack_frames(&self.walk_options(), |&stack, frames| {
                seen.clear();
                seen.extend(frames.iter().enumerate().filter_map(|(younger, frame)| {
                    Some((self.lookup(frame.code()?)?.body, younger))
                }));
                seen.sort_unstable();
                seen.dedup_by_key(|&mut (body, _)| body);
                for &(body, younger) in &seen {
                    let Some(body) = retained.get_mut(&body) else { continue };
                    body.stacks += 1;
                    if body.stacks <= Retained::MAX_STACKS_LISTED {
                        body.holders.push(Holder::Stack { stack, frame: frames[younger], younger });
                    }
                }
                ControlFlow::Continue(())
            })?;
            Ok(retained.into_values().collect())
        })
    }

    /// With their pins and callers.
    fn retired_bodies(&self) -> BTreeMap<BodyId, Retained> {
        let ledger = self.shared.ledger.lock();
        let retired = ledger.bodies().filter(|body| matches!(body.life, Life::Retired { .. }));
        let mut retained: BTreeMap<_, _> = retired
            .filter_map(|body| {
                let location = self.shared.index.locate(body.id.slot)?;
                let holders = Vec::from_iter((body.pins > 0).then_some(Holder::Pins(body.pins)));
                Some((body.id, Retained { location, holders, stacks: 0 }))
            })
            .collect();
        for caller in ledger.bodies() {
            let holder = Holder::Caller(caller.id);
            for &callee in caller.callees.iter().filter(|&&callee| callee != caller.id.slot) {
                if let Some(callee) = retained.get_mut(&ledger[callee].id)
                    && callee.holders.last() != Some(&holder)
                {
                    callee.holders.push(holder);
                }
            }
        }
        retained
    }
}
