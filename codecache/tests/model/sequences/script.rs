//! The operations, and how sequences of them are drawn.
//!
//! Any sequence is valid, so that any part of a failing one can be left out: an operation that makes no sense where it
//! stands does nothing.

use crate::code::Door;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::{bool::weighted, collection::vec, option};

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

/// The settings beside the reclaimer and the walker.
#[derive(Clone, Copy, Debug)]
pub(super) struct Setup {
    /// Whether the cache has room for only a few bodies.
    pub(super) is_small: bool,
    pub(super) has_threshold: bool,
    pub(super) evicts_parked: bool,
    pub(super) checks_anchors: bool,
    pub(super) interrupts: bool,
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
    pub(super) lands: bool,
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
}

/// What a collector does with its scan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Visits {
    Once,
    /// Its visitor panics at that stack, and a second one takes the rest.
    PanicAt(usize),
    Rewound,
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
    Retire(Nth),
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
    Pin(Nth),
    PinEntry(usize),
    Unpin(Nth),
    Store {
        word: usize,
        entry: usize,
    },
    Point {
        body: Nth,
        site: usize,
        aim: Aim,
    },
    SetWord(Nth),
    Rewrite(Nth),
    Invalidate(Vec<Nth>),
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
    Scan(Scan),
    Inspect,
}

#[derive(Clone, Debug)]
pub(super) enum Op {
    Move(Move),
    Change(Change),
}

/// Each sequence has a theme, since operations that are drawn from all features alike seldom meet.
pub(super) fn case() -> impl Strategy<Value = (Setup, Vec<Op>)> {
    let theme = |is_small, allocates| (setup(is_small, allocates), script(is_small, allocates));
    prop_oneof![
        4 => theme(false, false),
        3 => theme(true, false),
        2 => theme(false, true),
        1 => theme(true, true),
    ]
}

fn setup(is_small: bool, allocates: bool) -> impl Strategy<Value = Setup> {
    [0.25, 0.5, 0.5, 0.6, 0.3].map(weighted).prop_map(move |flags| {
        let [has_threshold, evicts_parked, checks_anchors, interrupts, unwinds] = flags;
        Setup {
            is_small,
            has_threshold,
            evicts_parked,
            checks_anchors,
            // Threads that never attach can be read in no other way.
            interrupts: interrupts || allocates,
            unwinds: unwinds && cfg!(unix),
            allocates,
        }
    })
}

fn script(is_small: bool, allocates: bool) -> impl Strategy<Value = Vec<Op>> {
    let phrase = prop_oneof![
        20 => phrase(),
        if is_small { 4 } else { 0 } => filling(),
        if allocates { 6 } else { 0 } => foreign(),
    ];
    (vec(new_body(), 0..=5), vec(phrase, 0..100)).prop_map(|(first, phrases)| {
        [vec![Op::Change(Change::Publish(first))], phrases.concat()].concat()
    })
}

/// Mostly one operation. The others reach, in one draw, states that would take a run of luck.
fn phrase() -> impl Strategy<Value = Vec<Op>> {
    let alike = |(call, anchors): (Call, Vec<bool>)| {
        let enter = |can_divert| Move::Enter(Call { can_divert, ..call.clone() });
        anchors.into_iter().flat_map(|it| parked_in(Move::Spawn, enter(it))).collect()
    };
    prop_oneof![
        24 => change().prop_map(|it| vec![Op::Change(it)]),
        10 => movement().prop_map(|it| vec![Op::Move(it)]),
        2 => (call(), vec(weighted(0.7), 1..=2)).prop_map(alike),
        2 => nth().prop_map(|it| [Move::Resume(it), Move::Park].map(Op::Move).to_vec()),
        1 => (nth(), call()).prop_map(|(it, call)| parked_in(Move::Resume(it), Move::Enter(call))),
    ]
}

fn parked_in(fiber: Move, level: Move) -> Vec<Op> {
    [fiber, level, Move::Park].map(Op::Move).to_vec()
}

/// Publishes a body that may be cooled and evicted.
fn filling() -> impl Strategy<Value = Vec<Op>> {
    (0..ENTRIES, option::weighted(0.7, 0..2_usize), new_body()).prop_map(|(entry, host, body)| {
        let fallback = host.map(|host| Change::SetFallback { entry, host });
        let publish = Change::Publish(vec![NewBody { entry: Some(entry), ..body }]);
        let changes = fallback.into_iter().chain([Change::SetEvictable(entry, true), publish]);
        changes.map(Op::Change).collect()
    })
}

fn foreign() -> impl Strategy<Value = Vec<Op>> {
    (0..RANGES, 0..4_usize, any::<bool>(), 0..8).prop_map(|(range, place, on_fiber, kind)| {
        let change = |change| vec![Op::Change(change)];
        match kind {
            0 => change(Change::Adopt(range)),
            1 => change(Change::PointFromOutside { range, place, on_fiber }),
            2 => vec![Op::Move(Move::PointInto { range, place })],
            3 => parked_in(Move::Spawn, Move::PointInto { range, place }),
            4 => change(Change::Free(Nth(place))),
            _ => change(Change::FreeLater(range)),
        }
    })
}

fn nth() -> impl Strategy<Value = Nth> {
    prop_oneof![2 => 0..3_usize, 1 => 0..8_usize].prop_map(Nth)
}

fn aim() -> impl Strategy<Value = Aim> {
    prop_oneof![
        4 => (0..2_usize).prop_map(Aim::Host),
        4 => (0..ENTRIES).prop_map(Aim::Entry),
        2 => nth().prop_map(Aim::Body),
        1 => nth().prop_map(Aim::Within),
        2 => Just(Aim::Same),
    ]
}

fn new_body() -> impl Strategy<Value = NewBody> {
    let padding = prop_oneof![2 => Just(0), 1 => 0..700_usize];
    (option::weighted(0.85, 0..ENTRIES), padding, weighted(0.8), [aim(), aim(), aim(), aim()])
        .prop_map(|(entry, padding, lands, links)| NewBody { entry, padding, lands, links })
}

fn call() -> impl Strategy<Value = Call> {
    let way = prop_oneof![
        5 => (0..ENTRIES).prop_map(Way::Call),
        1 => (0..ENTRIES).prop_map(Way::CallMacro),
        2 => (0..ENTRIES).prop_map(Way::Invoke),
        1 => nth().prop_map(Way::Pin),
        1 => (0..HEAP_WORDS).prop_map(Way::Heap),
        2 => nth().prop_map(Way::Function),
    ];
    (way, vec(select(&Door::LINKS[..]), 0..=3), weighted(0.9), weighted(0.9))
        .prop_map(|(way, doors, is_listed, can_divert)| Call { way, doors, is_listed, can_divert })
}

fn scan() -> impl Strategy<Value = Scan> {
    let visits = prop_oneof![
        6 => Just(Visits::Once),
        2 => (0..4_usize).prop_map(Visits::PanicAt),
        1 => Just(Visits::Rewound),
        1 => Just(Visits::OnDemand),
        1 => Just(Visits::Never),
    ];
    let flags = [0.2, 0.5, 0.2, 0.1, 0.4].map(weighted);
    (flags, visits, option::weighted(0.3, 0..2_usize)).prop_map(|(flags, visits, again)| {
        let [is_second, with_cycle, is_conservative, all, stop] = flags;
        Scan { collector: is_second.into(), with_cycle, is_conservative, all, stop, visits, again }
    })
}

fn movement() -> impl Strategy<Value = Move> {
    prop_oneof![
        8 => call().prop_map(Move::Enter),
        1 => (0..ENTRIES).prop_map(Move::Hold),
        1 => Just(Move::KeepRoot),
        1 => Just(Move::Upcall),
        5 => Just(Move::Return),
        2 => Just(Move::Throw),
        2 => Just(Move::Spawn),
        4 => nth().prop_map(Move::Resume),
        3 => Just(Move::Park),
        4 => (option::of(nth()), weighted(0.25)).prop_map(|(to, polls)| Move::Switch { to, polls }),
        1 => (0..12_usize).prop_map(Move::Fork),
    ]
}

fn change() -> impl Strategy<Value = Change> {
    let bodies = prop_oneof![
        14 => vec(new_body(), 1..=2).prop_map(Change::Publish),
        1 => vec(new_body(), 1..=2).prop_map(Change::Abandon),
        2 => nth().prop_map(Change::Retire),
        2 => nth().prop_map(Change::Pin),
        3 => nth().prop_map(Change::Unpin),
        5 => (nth(), 0..2_usize, aim()).prop_map(|(body, site, aim)| Change::Point { body, site, aim }),
        1 => nth().prop_map(Change::SetWord),
        1 => nth().prop_map(Change::Rewrite),
        3 => vec(nth(), 1..=2).prop_map(Change::Invalidate),
    ];
    let entries = (0..ENTRIES, 0..2_usize).prop_flat_map(|(entry, either)| {
        select(vec![
            Change::RetireEntry(entry),
            Change::DropEntry(entry),
            Change::SetFallback { entry, host: either },
            Change::SetEvictable(entry, either == 0),
            Change::Revive(entry),
            Change::PinEntry(entry),
            Change::Store { word: either, entry },
            Change::InvalidateEntry(entry),
        ])
    });
    let outside = prop_oneof![
        1 => (call(), any::<bool>()).prop_map(|(call, on_fiber)| Change::CallFromOutside { call, on_fiber }),
        2 => nth().prop_map(Change::Dismiss),
    ];
    prop_oneof![
        34 => bodies,
        15 => entries,
        7 => outside,
        2 => nth().prop_map(Change::DropFiber),
        1 => Just(Change::Safepoint),
        12 => Just(Change::Reclaim),
        6 => Just(Change::Advance),
        4 => Just(Change::AwaitInvalidations),
        14 => scan().prop_map(Change::Scan),
        3 => Just(Change::Inspect),
    ]
}
