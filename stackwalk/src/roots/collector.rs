//! Beginning a scan.

use super::scan::Scan;
use crate::addr::CodeAddr;
use crate::error::Error;
use crate::plant;
use crate::registry::{Activity, Demands, Registry};
use crate::thread::blocking_undisturbed;
use crate::unwind::{RootSearch, StackMaps, Walker};
use crate::walk::{DirtyStacks, Interrupts, Scope, Visitor, Walk, WalkOptions};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

/// How to scan.
#[derive(Clone)]
#[non_exhaustive]
pub struct ScanOptions {
    /// Only a root whose value is in one of these is reported. By default that is any but 0 and `usize::MAX`. For
    /// a range that fits 32 bits, a conservative scan also tests each half of a word.
    /// Values are compared as they are stored, so for tagged or compressed references, give the ranges of those values.
    pub heap: Vec<Range<usize>>,
    /// Whether to visit every stack, and not only those that have run since this collector saw them. Off by default.
    pub all: bool,
    /// Whether the carriers stay at their safepoints, so that roots can be [changed](Scan::set). Off by default.
    pub stop: bool,
    /// How long a carrier may take to answer before the scan fails. By default it is
    /// [the registry's](Registry::deadline), which a code cache sets to its own.
    pub deadline: Duration,
    /// How to reach a carrier that does not answer. Its roots are then conservative. A scan that
    /// [stops](Self::stop) never interrupts, since that carrier would run on.
    pub interrupts: Option<Interrupts>,
    maps: Option<Vec<Arc<dyn StackMaps>>>,
}

impl ScanOptions {
    /// Options to report every live word and saved register that points into the [`heap`](Self::heap).
    pub fn conservative() -> Self {
        Self {
            heap: Vec::from_iter(std::iter::once(1..usize::MAX)),
            all: false,
            stop: false,
            deadline: WalkOptions::INHERITED_DEADLINE,
            interrupts: None,
            maps: None,
        }
    }

    /// Options to report the slots that `maps` name, and those of each [`Anchor::roots`](crate::Anchor::roots).
    /// Give the maps of each code cache.
    pub fn precise(maps: impl IntoIterator<Item = Arc<dyn StackMaps>>) -> Self {
        Self { maps: Some(maps.into_iter().collect()), ..Self::conservative() }
    }
}

impl fmt::Debug for ScanOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("ScanOptions")
            .field("heap", &self.heap)
            .field("precise", &self.maps.is_some()))
        .field("all", &self.all)
        .field("stop", &self.stop)
        .finish_non_exhaustive()
    }
}

/// A collector's own record of which stacks have run. Cycles and other collectors do not disturb it. Clones share it.
#[derive(Clone, Debug)]
pub struct Collector(Arc<DirtyStacks>);

impl Collector {
    /// One that has seen no stack of `registry` yet.
    pub fn new(registry: &Registry) -> Self {
        Self(Arc::new(DirtyStacks::new(registry)))
    }

    /// Opens a scan, after waiting for any other walk, and returns once every carrier has answered it or stopped.
    ///
    /// With [`stop`](ScanOptions::stop), a carrier calls this inside [`blocking`](crate::blocking), and cannot
    /// leave that until the scan is dropped or has [resumed](Scan::resume_carriers) the carriers. Until then this
    /// thread can neither attach nor begin a walk or a cycle.
    ///
    /// # Errors
    /// [`Error::NotBlocked`], [`Error::NestedWalk`], or [`Error::Unreachable`] at the deadline. No stack then counts
    /// as seen.
    pub fn scan(&self, options: &ScanOptions) -> Result<Scan<'static>, Error> {
        let no_code = WalkOptions::new(CodeAddr(0)..CodeAddr(0), Walker::Precise);
        self.open(options, no_code, None).map(|walk| Scan::new(&walk, options.stop, None))
    }

    fn open(
        &self,
        options: &ScanOptions,
        mut frames: WalkOptions,
        also: Option<&DirtyStacks>,
    ) -> Result<Walk, Error> {
        let registry = &self.0.registry;
        if options.stop
            && registry.record_of_thread().is_some_and(|it| it.activity() == Activity::Running)
        {
            return Err(Error::NotBlocked);
        }
        if options.deadline != WalkOptions::INHERITED_DEADLINE {
            frames.deadline = options.deadline;
        }
        frames.interrupts = options.interrupts.filter(|_| !options.stop);
        let mut search = frames.search();
        search.roots = Some(Arc::new(RootSearch::new(&options.heap, options.maps.as_deref())));
        let backlogs =
            std::iter::once(&*self.0).chain(also).map(|user| user.backlog.clone()).collect();
        let scope = Scope { takes_all: options.all, backlogs };
        // The barrier cannot see a backlog (rule 18).
        #[allow(unused_mut)]
        let mut demands = Demands { all_stacks: true, stop: options.stop, ..Demands::default() };
        plant!(ScanWithoutStopping => demands.stop = false);
        blocking_undisturbed(|| {
            let mut walk = Walk::open(registry, &frames, search, demands, scope, None)?
                .expect("it had no time limit");
            walk.handshake(None).map(|_finished| walk)
        })
    }
}

/// As [`Collector::scan`], in a walk that also serves `dirty`, and shows its frames to `visitor`.
pub fn scan_with<'a>(
    collector: &Collector,
    options: &ScanOptions,
    (dirty, frames): (&mut DirtyStacks, WalkOptions),
    visitor: &'a mut (dyn Visitor + Send),
) -> Result<Scan<'a>, Error> {
    assert!(dirty.registry == collector.0.registry, "the collector is of another registry");
    dirty.prepare_for(&frames);
    collector
        .open(options, frames, Some(dirty))
        .map(|walk| Scan::new(&walk, options.stop, Some(visitor)))
}
