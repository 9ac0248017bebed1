//! The one interface through which tools hear what the cache does.

use crate::body::Location;
use crate::stats::Stats;
use crate::symbol::Symbol;
use stackwalk::Pause;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Hears of every install and free, and of cycles and their pauses. List one in
/// [`Config::observers`](crate::Config::observers).
///
/// All but `installed` are called from within a cycle. So they cannot start another, and must not
/// wait for a thread that may. If one panics, the cache finishes the operation and then resumes the
/// panic in its caller; a panic in `pause` is ignored.
#[allow(unused_variables)]
pub trait Observer: Send + Sync {
    /// A body is complete and can be looked up, but no entry leads to it yet. Called by the thread
    /// that publishes it. The pads of an [invalidated](crate::CodeCache::invalidate) body are installed, and later freed,
    /// as a body of their own with its tag and name; that call cannot start a cycle.
    fn installed(&self, body: &Body<'_>) {}

    /// These bodies are about to be freed. They are still intact and can be looked up. Called by the
    /// thread that runs the cycle, which counts as blocked. No walk is open, so this may start one.
    fn freeing(&self, bodies: &[Body<'_>]) {}

    /// The cache is being dropped with these bodies still in it. By default it is `freeing`.
    fn closing(&self, bodies: &[Body<'_>]) {
        self.freeing(bodies);
    }

    /// The thread that runs a cycle has finished a phase of it, or a slice of one. The cycle's
    /// walk may still be open, so this cannot start another.
    fn phase(&self, phase: &Phase) {}

    /// Reclamation kept a carrier from its work. Usually called by that carrier, so keep it brief,
    /// and do not reserve, reclaim or walk.
    fn pause(&self, pause: Pause) {}
}

/// A body, as an observer sees it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Body<'a> {
    /// Where it is.
    pub location: Location,
    /// What [`Region::describe`](crate::Region::describe) said of it.
    pub symbol: Option<Arc<Symbol>>,
    /// Its machine code. It is empty for [foreign memory](crate::CodeCache::adopt) that has no symbol.
    pub code: &'a [u8],
}

/// One stretch of a cycle's work.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Phase {
    /// The cycle, numbered from 1.
    pub cycle: u64,
    /// What was done.
    pub kind: PhaseKind,
    /// From when.
    pub began: Instant,
    /// For how long.
    pub duration: Duration,
    /// The cache's counters at its end.
    pub stats: Stats,
}

/// The phases of a cycle, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PhaseKind {
    /// Waiting for each carrier to answer, or to stop.
    Handshake,
    /// Walking stacks.
    Mark,
    /// Freeing what nothing reaches.
    Sweep,
}
