//! The operations that sequences are made of.
//!
//! Any sequence is valid, so that any part of a failing one can be left out: an operation that makes no sense where it
//! stands does nothing.

use crate::code::Door;
use std::time::Duration;

/// Few of each, so that operations meet.
pub(super) const ENTRIES: usize = 3;
pub(super) const RANGES: usize = 2;
pub(super) const COLLECTORS: usize = 2;
pub(super) const HEAP_WORDS: usize = 2;

/// One of the things that an operation could apply to, counted from the newest and round again.
#[derive(Clone, Copy, Debug)]
pub(super) struct Nth(pub(super) usize);

impl Nth {
    pub(super) fn of<T>(self, candidates: impl IntoIterator<Item = T>) -> Option<T> {
        let mut all = Vec::from_iter(candidates);
        let index = all.len().checked_sub(1)? - self.0 % all.len();
        Some(all.swap_remove(index))
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Which {
    /// Freed ones too, whose ids are stale.
    Any(Nth),
    /// Of those that can run again.
    Live(Nth),
    /// Of those that have frames.
    Entered(Nth),
}

/// The settings beside the reclaimer and the walker.
#[derive(Clone, Copy, Debug)]
pub(super) struct Setup {
    /// Whether the cache has room for only a few bodies.
    pub(super) is_small: bool,
    pub(super) has_threshold: bool,
    pub(super) evicts_parked: bool,
    pub(super) checks_anchors: bool,
    pub(super) interrupts: bool,
    /// How long a thread that polls goes without a safepoint. A cycle that may interrupt it does so much sooner.
    pub(super) poll_interval: Duration,
    pub(super) is_debuggable: bool,
    /// Whether so many other threads are attached that cycles pass over those which stay blocked.
    pub(super) is_crowded: bool,
    /// Whether bodies have unwind information.
    pub(super) unwinds: bool,
    /// Whether there are functions with no entry, and foreign ranges.
    pub(super) allocates: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Aim {
    Host(usize),
    Entry(usize),
    Body(Nth),
    Within(Nth),
    /// As the link before it.
    Same,
}

#[derive(Clone, Debug)]
pub(super) struct NewBody {
    /// With none, it is an allocator's function.
    pub(super) entry: Option<usize>,
    pub(super) padding: usize,
    /// It is written in place, in a longer region that is then truncated, and has data beside it.
    pub(super) is_elaborate: bool,
    pub(super) lands: bool,
    pub(super) landing_replaces_frame: bool,
    /// By [`Door::LINKS`].
    pub(super) links: [Aim; 4],
}

/// Where a call gets its first address.
#[derive(Clone, Copy, Debug)]
pub(super) enum Way {
    Call(usize),
    CallMacro(usize),
    Invoke(usize),
    Pin(Nth),
    Heap(usize),
    Function(Nth),
}

#[derive(Clone, Debug)]
pub(super) struct Call {
    pub(super) way: Way,
    /// Those that lead to no body are passed over.
    pub(super) doors: Vec<Door>,
    pub(super) is_listed: bool,
    pub(super) can_divert: bool,
    /// Whether each of its frames runs a cycle as it lands.
    pub(super) reclaims_on_landing: bool,
}

/// What a collector does with its scan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Visits {
    Once,
    /// Its visitor panics at that stack, and a second one takes the rest.
    PanicAt(usize),
    Rewound,
    /// Once it has stopped the carriers and let them go on.
    AfterResuming,
    OnDemand,
    Never,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Scan {
    pub(super) collector: usize,
    pub(super) with_cycle: bool,
    pub(super) is_conservative: bool,
    pub(super) all: bool,
    /// It then moves each precise root.
    pub(super) stop: bool,
    pub(super) visits: Visits,
    /// The stacks that it wants to see next time too, by their number's remainder.
    pub(super) again: Option<usize>,
}

/// Moves the sequence to another frame, stack, thread or process, where it goes on.
#[derive(Clone, Debug)]
pub(super) enum Move {
    Enter(Call),
    Hold(usize),
    KeepRoot,
    PointInto {
        range: usize,
        place: usize,
    },
    Upcall,
    /// Ends the youngest of those five, or else the fiber or the thread.
    Return,
    /// The same, by a panic if bodies have unwind information.
    Throw,
    Spawn,
    Resume(Nth),
    Park,
    /// To another thread, or a new one. This one meanwhile blocks, or comes to a safepoint only seldom.
    Switch {
        to: Option<Nth>,
        polls: bool,
    },
    /// The child takes that many of the next operations too.
    Fork(usize),
}

#[derive(Clone, Debug)]
pub(super) enum Change {
    Publish(Vec<NewBody>),
    /// Writes and links them, and then drops their regions.
    Abandon(Vec<NewBody>),
    Retire(Which),
    RetireEntry(usize),
    Free(Nth),
    /// A new one takes its place.
    DropEntry(usize),
    SetFallback {
        entry: usize,
        host: usize,
    },
    SetEvictable(usize, bool),
    Revive(usize),
    Pin(Which),
    PinEntry(usize),
    Unpin(Nth),
    Store {
        word: usize,
        entry: usize,
    },
    Point {
        body: Which,
        site: usize,
        aim: Aim,
    },
    SetWord(Which),
    Rewrite(Nth),
    Invalidate(Vec<Which>),
    InvalidateEntry(usize),
    AwaitInvalidations,
    Adopt(usize),
    FreeLater(usize),
    /// A thread or a fiber that the registry does not know makes the call, and waits inside it.
    CallFromOutside {
        call: Call,
        on_fiber: bool,
    },
    PointFromOutside {
        range: usize,
        place: usize,
        on_fiber: bool,
    },
    Dismiss(Nth),
    DropFiber(Nth),
    Safepoint,
    Reclaim,
    /// The least that a slice can do.
    Advance,
    /// Of a second cache on the same registry: a whole cycle, or else a slice.
    OtherCycle(bool),
    Scan(Scan),
    Inspect,
}

#[derive(Clone, Debug)]
pub(super) enum Op {
    Move(Move),
    Change(Change),
}
