//! How sequences are drawn.
//!
//! Faults lie where two or three features meet, and operations that are drawn from all features alike seldom do. So each
//! sequence takes a few features at random, and leaves the others out.

use super::script::{
    Aim, Call, Change, ENTRIES, HEAP_WORDS, Move, NewBody, Nth, Op, RANGES, Scan, Setup, Visits,
    Way, Which,
};
use crate::code::Door;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::Union;
use proptest::{bool::weighted, collection::vec, option};
use std::time::Duration;

/// Mostly one operation. A longer one reaches, in one draw, a state that would take a run of luck.
type Phrase = BoxedStrategy<Vec<Op>>;

#[derive(Clone, Copy, Debug)]
struct Features {
    links: bool,
    holders: bool,
    invalidation: bool,
    scans: bool,
    slices: bool,
    threads: bool,
    forks: bool,
    outsiders: bool,
    eviction: bool,
    allocator: bool,
}

pub(super) fn case() -> impl Strategy<Value = (Setup, Vec<Op>)> {
    let flags = [0.4, 0.3, 0.5, 0.4, 0.3, 0.5, 0.25, 0.2, 0.3, 0.25].map(weighted).no_shrink();
    flags.prop_flat_map(|flags| {
        let [
            links,
            holders,
            invalidation,
            scans,
            slices,
            threads,
            forks,
            outsiders,
            eviction,
            allocator,
        ] = flags;
        let features = Features {
            links,
            holders,
            invalidation,
            scans,
            slices,
            threads,
            forks,
            outsiders,
            eviction,
            allocator,
        };
        (features.setup(), features.script())
    })
}

impl Features {
    fn setup(self) -> impl Strategy<Value = Setup> {
        [0.2, 0.5, 0.5, 0.6, 0.3, 0.15, 0.4].map(weighted).prop_map(move |flags| {
            let [
                has_threshold,
                evicts_parked,
                checks_anchors,
                interrupts,
                unwinds,
                is_debuggable,
                is_crowded,
            ] = flags;
            Setup {
                is_small: self.eviction,
                poll_interval: Duration::from_millis(3),
                has_threshold,
                evicts_parked,
                checks_anchors,
                // Threads that never attach can be read in no other way.
                interrupts: interrupts || self.allocator,
                // An emulator misses what is written through `/proc`.
                is_debuggable: is_debuggable && cfg!(all(unix, target_arch = "x86_64")),
                is_crowded: is_crowded && self.threads,
                unwinds: unwinds && cfg!(unix),
                allocates: self.allocator,
            }
        })
    }

    fn script(self) -> impl Strategy<Value = Vec<Op>> {
        let all = [
            (true, 8, self.bodies()),
            (true, 10, self.frames()),
            (true, 4, changes(prop_oneof![5 => Just(Change::Reclaim), 1 => Just(Change::Inspect)])),
            (self.links, 6, self.patching()),
            (self.holders, 4, holding()),
            (self.invalidation, 6, invalidating()),
            (self.scans, 7, changes(scan().prop_map(Change::Scan))),
            (self.slices, 6, slicing()),
            (self.threads, 4, self.switching()),
            (self.forks, 2, moves((0..12_usize).prop_map(|ops| [Move::Fork(ops)]))),
            (self.outsiders, 3, self.intruding()),
            (self.eviction, 5, self.filling()),
            (self.allocator, 6, foreign()),
        ];
        let chosen =
            all.into_iter().filter_map(|(is_on, weight, it)| is_on.then_some((weight, it)));
        (vec(self.new_body(), 0..=6), vec(Union::new_weighted(chosen.collect()), 0..120)).prop_map(
            |(first, phrases)| {
                [vec![Op::Change(Change::Publish(first))], phrases.concat()].concat()
            },
        )
    }

    fn bodies(self) -> Phrase {
        changes(prop_oneof![
            16 => vec(self.new_body(), 1..=2).prop_map(Change::Publish),
            1 => vec(self.new_body(), 1..=2).prop_map(Change::Abandon),
            2 => which().prop_map(Change::Retire),
            1 => (0..ENTRIES).prop_map(Change::RetireEntry),
            2 => (0..ENTRIES).prop_map(Change::DropEntry),
        ])
    }

    fn frames(self) -> Phrase {
        let alike = |(call, anchors): (Call, Vec<bool>)| {
            let enter = |can_divert| Move::Enter(Call { can_divert, ..call.clone() });
            Vec::from_iter(anchors.into_iter().flat_map(|it| [Move::Spawn, enter(it), Move::Park]))
        };
        let plain = [
            Move::Return,
            Move::Return,
            Move::Throw,
            Move::Park,
            Move::Spawn,
            Move::KeepRoot,
            Move::Upcall,
        ];
        prop_oneof![
            8 => moves(select(plain.to_vec()).prop_map(|it| [it])),
            3 => moves(self.call().prop_map(|call| [Move::Enter(call)])),
            4 => moves((self.call(), vec(weighted(0.7), 1..=2)).prop_map(alike)),
            2 => moves(nth().prop_map(|it| [Move::Resume(it)])),
            2 => moves(nth().prop_map(|it| [Move::Resume(it), Move::Park])),
            1 => moves(nth().prop_map(|it| [Move::Resume(it), Move::Return, Move::Park])),
            1 => moves((nth(), self.call()).prop_map(|(it, call)| [Move::Resume(it), Move::Enter(call), Move::Park])),
            1 => changes(nth().prop_map(Change::DropFiber)),
        ]
        .boxed()
    }

    fn patching(self) -> Phrase {
        changes(prop_oneof![
            6 => (which(), 0..2_usize, self.aim()).prop_map(|(body, site, aim)| Change::Point { body, site, aim }),
            2 => (0..ENTRIES, 0..2_usize).prop_map(|(entry, host)| Change::SetFallback { entry, host }),
            1 => which().prop_map(Change::SetWord),
            1 => nth().prop_map(Change::Rewrite),
        ])
    }

    /// Leaves this thread inside whatever it has entered or resumed first.
    fn switching(self) -> Phrase {
        let first = prop_oneof![
            Just(vec![]),
            self.call().prop_map(|call| vec![Move::Enter(call)]),
            self.call().prop_map(|call| vec![Move::Enter(call), Move::Spawn]),
            nth().prop_map(|it| vec![Move::Resume(it)]),
        ];
        let switch =
            (option::of(nth()), weighted(0.2)).prop_map(|(to, polls)| Move::Switch { to, polls });
        moves((first, switch).prop_map(|(first, switch)| [first, vec![switch]].concat()))
    }

    fn intruding(self) -> Phrase {
        let call = |(call, on_fiber)| Change::CallFromOutside { call, on_fiber };
        changes(prop_oneof![
            (self.call(), any::<bool>()).prop_map(call),
            nth().prop_map(Change::Dismiss)
        ])
    }

    fn filling(self) -> Phrase {
        let evictable = |(entry, host, body): (_, Option<_>, _)| {
            let fallback = host.map(|host| Change::SetFallback { entry, host });
            let publish = Change::Publish(vec![NewBody { entry: Some(entry), ..body }]);
            let changes = fallback.into_iter().chain([Change::SetEvictable(entry, true), publish]);
            Vec::from_iter(changes.map(Op::Change))
        };
        prop_oneof![
            6 => (0..ENTRIES, option::weighted(0.7, 0..2_usize), self.new_body()).prop_map(evictable),
            1 => changes((0..ENTRIES).prop_map(|entry| Change::SetEvictable(entry, false))),
            1 => changes((0..ENTRIES).prop_map(Change::Revive)),
            2 => changes((0..ENTRIES).prop_map(Change::DropEntry)),
        ]
        .boxed()
    }

    fn aim(self) -> impl Strategy<Value = Aim> {
        let links = u32::from(self.links);
        prop_oneof![
            4 => (0..2_usize).prop_map(Aim::Host),
            3 => (0..ENTRIES).prop_map(Aim::Entry),
            3 * links => nth().prop_map(Aim::Body),
            links => nth().prop_map(Aim::Within),
            4 * links => Just(Aim::Same),
        ]
    }

    fn new_body(self) -> impl Strategy<Value = NewBody> {
        let (entry, padding) =
            (option::weighted(0.75, 0..ENTRIES), option::weighted(0.3, 0..700_usize));
        let (flags, links) = ([0.2, 0.85, 0.3].map(weighted), [(); 4].map(|()| self.aim()));
        (entry, padding, flags, links).prop_map(|(entry, padding, flags, links)| {
            let ([is_elaborate, lands, landing_replaces_frame], padding) =
                (flags, padding.unwrap_or(0));
            NewBody { entry, padding, is_elaborate, lands, landing_replaces_frame, links }
        })
    }

    fn call(self) -> impl Strategy<Value = Call> {
        let way = prop_oneof![
            4 => (0..ENTRIES).prop_map(Way::Call),
            1 => (0..ENTRIES).prop_map(Way::CallMacro),
            1 => (0..ENTRIES).prop_map(Way::Invoke),
            2 * u32::from(self.holders) => nth().prop_map(Way::Pin),
            u32::from(self.holders) => (0..HEAP_WORDS).prop_map(Way::Heap),
            4 * u32::from(self.allocator) => nth().prop_map(Way::Function),
        ];
        let doors = vec(select(&Door::LINKS[..]), 0..=3);
        (way, doors, [0.9, 0.9, 0.3].map(weighted)).prop_map(|(way, doors, flags)| {
            let [is_listed, can_divert, reclaims_on_landing] = flags;
            Call { way, doors, is_listed, can_divert, reclaims_on_landing }
        })
    }
}

fn changes(change: impl Strategy<Value = Change> + 'static) -> Phrase {
    change.prop_map(|it| vec![Op::Change(it)]).boxed()
}

fn moves(moves: impl Strategy<Value: IntoIterator<Item = Move>> + 'static) -> Phrase {
    moves.prop_map(|it| it.into_iter().map(Op::Move).collect()).boxed()
}

fn nth() -> impl Strategy<Value = Nth> {
    prop_oneof![2 => 0..3_usize, 1 => 0..8_usize].prop_map(Nth)
}

fn which() -> impl Strategy<Value = Which> {
    prop_oneof![
        nth().prop_map(Which::Any),
        nth().prop_map(Which::Live),
        nth().prop_map(Which::Entered)
    ]
}

fn holding() -> Phrase {
    prop_oneof![
        2 => changes(which().prop_map(Change::Pin)),
        1 => changes((0..ENTRIES).prop_map(Change::PinEntry)),
        3 => changes(nth().prop_map(Change::Unpin)),
        2 => changes((0..HEAP_WORDS, 0..ENTRIES).prop_map(|(word, entry)| Change::Store { word, entry })),
        2 => moves((0..ENTRIES).prop_map(|entry| [Move::Hold(entry)])),
    ]
    .boxed()
}

fn invalidating() -> Phrase {
    changes(prop_oneof![
        4 => vec(which(), 1..=2).prop_map(Change::Invalidate),
        1 => (0..ENTRIES).prop_map(Change::InvalidateEntry),
        3 => Just(Change::AwaitInvalidations),
    ])
}

fn slicing() -> Phrase {
    changes(prop_oneof![
        6 => Just(Change::Advance),
        1 => Just(Change::Safepoint),
        2 => any::<bool>().prop_map(Change::OtherCycle),
    ])
}

fn scan() -> impl Strategy<Value = Scan> {
    let visits = prop_oneof![
        6 => Just(Visits::Once),
        2 => (0..4_usize).prop_map(Visits::PanicAt),
        4 => select(&[Visits::Rewound, Visits::AfterResuming, Visits::OnDemand, Visits::Never][..]),
    ];
    let flags = [0.2, 0.5, 0.2, 0.1, 0.4].map(weighted);
    (flags, visits, option::weighted(0.3, 0..2_usize)).prop_map(|(flags, visits, again)| {
        let [is_second, with_cycle, is_conservative, all, stop] = flags;
        Scan { collector: is_second.into(), with_cycle, is_conservative, all, stop, visits, again }
    })
}

fn foreign() -> Phrase {
    let pointer = || (0..RANGES, 0..4_usize);
    let from_outside =
        |((range, place), on_fiber)| Change::PointFromOutside { range, place, on_fiber };
    prop_oneof![
        3 => changes((0..RANGES).prop_map(Change::FreeLater)),
        1 => changes((0..RANGES).prop_map(Change::Adopt)),
        2 => changes(nth().prop_map(Change::Free)),
        1 => changes((pointer(), any::<bool>()).prop_map(from_outside)),
        1 => changes(nth().prop_map(Change::Dismiss)),
        1 => moves(pointer().prop_map(|(range, place)| [Move::PointInto { range, place }])),
        1 => moves(pointer().prop_map(|(range, place)| [Move::Spawn, Move::PointInto { range, place }, Move::Park])),
    ]
    .boxed()
}
