//! Checking the precise walker: keeping and naming each call that has reached a safepoint with no anchor.
//!
//! The walk proposes words that a live chain of frame records leads to, and the code that they point into decides. Every
//! walk of a cycle is checked, and not only the last before a free, since a parked stack's summary outlasts its walk.

use crate::arch;
use crate::body::{BodyId, Location};
use crate::config::Config;
use crate::ledger::Dead;
use crate::store::{Feature, Locks, Store};
use crate::symbol::Symbol;
use stackwalk::internal::{ends_with_call, find_unanchored};
use stackwalk::sync::{IS_MODEL, plain::Mutex};
use stackwalk::{Frame, ReturnAddr, StackId, WalkOptions, Walker};
use std::collections::BTreeMap;
use std::fmt;
use std::io::Write;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// A call that has reached a safepoint with no anchor, found by [`Config::check_anchors`]. It displays as a sentence.
///
/// A word counts as a frame only if it follows a call instruction, and the chain of frame pointers leads to it. The
/// check is no substitute for anchors:
///
/// - It finds a call only if a cycle comes while that call is under way.
/// - It misses a call if a younger host function uses the frame pointer's register for something else, as optimised
///   x86-64 code may. Build the host with frame pointers to rule that out.
/// - On x86-64, if the host function keeps no frame pointer, the compiled function must make its whole frame in its
///   prologue, with `push` and `sub rsp`. A finished call of such a function can then, rarely, be reported as a live
///   one.
/// - A frame that it finds is not diverted, and its references are not roots.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MissingAnchor {
    /// The body that makes the call.
    pub location: Location,
    /// What was [said](crate::Region::describe) of that body.
    pub symbol: Option<Arc<Symbol>>,
    /// Where the call ends, in bytes from the start of the body.
    pub return_offset: usize,
    /// The first stack on which it was found.
    pub stack: StackId,
}

impl fmt::Display for MissingAnchor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { location: Location { body, .. }, symbol, return_offset, stack } = self;
        write!(f, "the call that returns to offset {return_offset:#x} of {body}")?;
        if let Some(symbol) = symbol {
            let line = symbol.line_at(return_offset - 1).map(|line| format!(", line {line}"));
            write!(f, " (`{}`{})", symbol.name, line.unwrap_or_default())?;
        }
        write!(f, " has reached a safepoint with no anchor, on {stack}")
    }
}

#[derive(Default)]
pub(crate) struct Checking(Mutex<Findings>);

#[derive(Default)]
struct Findings {
    calls: BTreeMap<(BodyId, usize), MissingAnchor>,
    /// They are printed after the walk, since a stopped carrier may hold the lock of standard error.
    unprinted: Vec<MissingAnchor>,
}

impl Feature for Checking {
    fn marking_ends(&self, _: &Store) {
        let unprinted = std::mem::take(&mut self.0.lock().unprinted);
        for call in unprinted {
            _ = writeln!(std::io::stderr(), "codecache: {call}; its code is kept");
        }
    }

    fn freeing(&self, _: &Store, dead: &[Dead]) {
        let calls = &mut self.0.lock().calls;
        for &Dead { id, .. } in dead {
            calls.extract_if((id, 0)..=(id, usize::MAX), |_, _| true).for_each(drop);
        }
    }

    fn freeze(&self) -> Box<dyn Locks + '_> {
        Box::new(self.0.lock())
    }
}

fn is_on(config: &Config) -> bool {
    // A model's stacks have no words.
    config.check_anchors && config.walker == Walker::Precise && !IS_MODEL
}

/// The options for a walk whose visitor [confirms](StackCheck::confirm) what it is given.
pub(crate) fn walk_options(store: &Store) -> WalkOptions {
    let mut options = store.walk_options();
    if is_on(&store.config) {
        find_unanchored(&mut options);
    }
    options
}

pub(crate) fn missing_anchors(store: &Store) -> Vec<MissingAnchor> {
    let list = || store.features.get::<Checking>().0.lock().calls.values().cloned().collect();
    if is_on(&store.config) { list() } else { Vec::new() }
}

/// The check of one stack's frames, in their order.
pub(crate) struct StackCheck<'a> {
    store: &'a Store,
    stack: StackId,
    /// Where in its chain the caller of the last frame to be confirmed lies.
    caller: Option<u16>,
}

impl<'a> StackCheck<'a> {
    pub(crate) fn new(store: &'a Store, stack: StackId) -> Self {
        Self { store, stack, caller: None }
    }

    /// Gives the body in which a [`Frame::Unanchored`] is truly a frame. If that has called the host, it notes the call.
    ///
    /// # Safety
    /// No body is freed meanwhile.
    #[cold]
    pub(crate) unsafe fn confirm(&mut self, frame: Frame) -> Option<Location> {
        let Frame::Unanchored { addr, depth, link } = frame else { return None };
        let location = self.store.index.lookup_inside(addr.call_site())?;
        // SAFETY: the body is not freed.
        if !unsafe { can_return_to(self.store, location, addr, depth) } {
            return None;
        }
        if self.caller.replace(link.wrapping_add(1)) != Some(link) || depth.is_some() {
            self.note(location, addr.0 - location.start.0);
        }
        Some(location)
    }

    fn note(&self, location: Location, return_offset: usize) {
        let symbol = self.store.index.symbol(location.body);
        let call = MissingAnchor { location, symbol, return_offset, stack: self.stack };
        let Findings { calls, unprinted } = &mut *self.store.features.get::<Checking>().0.lock();
        calls.entry((location.body, return_offset)).or_insert_with(|| {
            unprinted.push(call.clone());
            call
        });
    }
}

/// Whether a call ends at `addr`, and stores its return address `depth` bytes below its caller's frame pointer.
///
/// # Safety
/// The body is not freed meanwhile.
unsafe fn can_return_to(
    store: &Store,
    Location { body, start, len, .. }: Location,
    addr: ReturnAddr,
    depth: Option<NonZeroU32>,
) -> bool {
    // SAFETY: the body is not freed.
    let is_pads = unsafe { store.index.sites(body.slot) }.is_some_and(|it| it.body != body);
    if is_pads || addr.0 > start.0 + len {
        return false;
    }
    // SAFETY: it is a byte of the body, which may be patched meanwhile.
    let byte = |at| unsafe { &*std::ptr::with_exposed_provenance::<AtomicU8>(at) }.load(Relaxed);
    let code = Vec::from_iter([0; 8].into_iter().chain((start.0..addr.0).map(byte)));
    code.last_chunk().is_some_and(ends_with_call)
        && depth.is_none_or(|it| arch::depth_of_return_address(&code) == Some(it.get() as usize))
}
