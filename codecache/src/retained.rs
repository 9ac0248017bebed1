//! Why is a retired body still alive?

use crate::body::{BodyId, Location};
use crate::checking::{self, StackCheck};
use crate::code::CodeCache;
use crate::error::Error;
use crate::ledger::Life;
use crate::roots::in_heap;
use crate::store::Store;
use stackwalk::{Frame, StackInfo, StackState, UnattachedStack};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::ControlFlow;

/// A retired body that has not been freed. It prints as a sentence, such as `body 7 is kept by thread 4711`.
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
    /// An address that [`Config::code_roots`](crate::Config::code_roots) reports.
    Heap,
    /// A [call that asks nothing](crate::Entry::invoke), whose frames are never read. It has been open for so long
    /// that it may have reached this body through a cell, a pin or the heap. The oldest such call is named.
    #[non_exhaustive]
    Call {
        /// What walks report it as.
        stack: StackInfo,
    },
}

impl fmt::Display for Retained {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((first, others)) = self.holders.split_first() else {
            return write!(f, "{} only waits for the next cycle", self.location.body);
        };
        write!(f, "{} is kept by {first}", self.location.body)?;
        others.iter().try_for_each(|holder| write!(f, ", {holder}"))?;
        if self.stacks > Self::MAX_STACKS_LISTED {
            write!(f, ", and further stacks: {} in all", self.stacks)?;
        }
        Ok(())
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stack { stack, .. } => match (stack.unattached, stack.state) {
                (Some(UnattachedStack::Thread(id)), _) => write!(f, "thread {id}"),
                (Some(UnattachedStack::Fiber(low)), _) => write!(f, "the fiber's stack at {low}"),
                (_, StackState::Parked) => write!(f, "parked {}", stack.id),
                (_, StackState::Calling) => f.write_str("a call through its entry"),
                _ => write!(f, "{}", stack.id),
            },
            Self::Pins(1) => f.write_str("a pin"),
            Self::Pins(pins) => write!(f, "{pins} pins"),
            Self::Caller(body) => write!(f, "a call in {body}"),
            Self::Heap => f.write_str("an address in the heap"),
            Self::Call { .. } => f.write_str("an open call that may have reached it"),
        }
    }
}

impl CodeCache {
    /// Every retired body that has not been freed, oldest first, with what keeps it. It walks all
    /// stacks afresh.
    ///
    /// It waits for a cycle that is under way, and finishes one that [slices](Self::advance) have left.
    pub fn retained(&self) -> Result<Vec<Retained>, Error> {
        self.core.between_cycles(|| find_retained(&self.core.store))
    }
}

/// The caller is blocked, or the walk would find the addresses in our own frames (rule 13).
fn find_retained(store: &Store) -> Result<Vec<Retained>, Error> {
    let (mut retained, mut seen) = (with_pins_and_callers(store), Vec::new());
    for body in in_heap(store) {
        retained.entry(body).and_modify(|body| body.holders.push(Holder::Heap));
    }
    let mut oldest_call: Option<(u64, StackInfo)> = None;
    let mut frames = Vec::new();
    store.registry.walk_all_stack_frames(&checking::walk_options(store), |&stack, found| {
        let mut check = StackCheck::new(store, stack.id);
        frames.clear();
        frames.extend(found.iter().filter_map(|&frame| match frame {
            Frame::Unanchored { addr, .. } => {
                // SAFETY: the caller keeps cycles from running.
                unsafe { check.confirm(frame) }.map(|_| Frame::Return(addr))
            }
            _ => Some(frame),
        }));
        let call = stack.unseen_since.map(|date| (date, stack));
        oldest_call = oldest_call.into_iter().chain(call).min_by_key(|&(date, _)| date);
        seen.clear();
        seen.extend(frames.iter().enumerate().flat_map(|(younger, frame)| {
            let touching = |pc| {
                store.index.lookup_inside(pc).into_iter().chain(store.index.touching_outside(pc))
            };
            frame.code().into_iter().flat_map(touching).map(move |it| (it.body, younger))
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
    if let Some((date, stack)) = oldest_call {
        let ledger = store.ledger.lock();
        let is_kept = |id| ledger.find(id).is_some_and(|body| ledger.may_have_entered(date, body));
        let kept = retained.iter_mut().filter(|(id, _)| is_kept(**id));
        kept.for_each(|(_, body)| body.holders.push(Holder::Call { stack }));
    }
    Ok(retained.into_values().collect())
}

fn with_pins_and_callers(store: &Store) -> BTreeMap<BodyId, Retained> {
    let ledger = store.ledger.lock();
    let retired =
        ledger.bodies().filter(|body| matches!(body.life, Life::Retired | Life::Invalidated));
    BTreeMap::from_iter(retired.filter_map(|body| {
        let callers =
            BTreeSet::from_iter(ledger.callers(body.id.slot).filter(|&it| it != body.id.slot));
        let callers = callers.into_iter().map(|it| Holder::Caller(ledger.body(it).id));
        let pins = body.extras().holders.pins;
        let holders = (pins > 0).then_some(Holder::Pins(pins)).into_iter().chain(callers).collect();
        Some((
            body.id,
            Retained { location: store.index.locate(body.id.slot)?, holders, stacks: 0 },
        ))
    }))
}
