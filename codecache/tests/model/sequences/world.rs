//! A cache beside its reference, and the comparisons that follow each operation.

use super::Event;
use super::outsider::Outsider;
use super::reference::{Fate, Frame, Life, Link, Place, Range, Reference};
use super::script::{COLLECTORS, ENTRIES, HEAP_WORDS, RANGES, Setup};
use crate::code::{self, Door, Ending, Function, Route, Step};
use codecache::roots::Collector;
use codecache::stackwalk::StackId;
use codecache::{
    BodyId, CallSite, CodeAddr, CodeCache, Config, DataWord, Entry, Pin, Reclaimer, Walker,
};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, mpsc};
use testkit::Green;

/// The values of roots. No other word of a stack is likely to be one.
pub(super) const HEAP: std::ops::Range<usize> = 0x7e57 << 48..0x7e58 << 48;

/// Foreign memory. Nothing points into its first block but the references to the whole.
static MEMORY: [[u8; 256]; RANGES + 1] = [[0; _]; _];

/// The two pieces of a foreign range.
pub(super) fn pieces(range: usize) -> [std::ops::Range<*const u8>; 2] {
    [32..96, 128..192].map(|piece| MEMORY[range + 1][piece].as_ptr_range())
}

/// What the cache has let go of.
#[derive(Clone, Copy, Debug)]
pub(super) enum Gone {
    Body(usize),
    Landing(usize),
    Range(usize),
}

/// Reports that it has been dropped.
pub(super) struct Notice(Gone, mpsc::Sender<Gone>);

impl Drop for Notice {
    fn drop(&mut self) {
        let _ = self.1.send(self.0);
    }
}

/// What the library has given for one body.
pub(super) struct Handles {
    pub(super) id: BodyId,
    pub(super) address: usize,
    pub(super) sites: Vec<CallSite>,
    pub(super) word: DataWord,
    /// The address of a word of data, which has the body's number.
    pub(super) data: Option<usize>,
}

/// The library's side is in step with the reference's: a body, an entry, a pin or a stack has the same number in both.
pub(super) struct World {
    pub(super) reference: Reference,
    pub(super) setup: Setup,
    pub(super) reclaimer: Reclaimer,
    pub(super) walker: Walker,
    pub(super) cache: CodeCache,
    pub(super) other_cache: Option<CodeCache>,
    pub(super) bodies: Vec<Handles>,
    /// Boxed, since calls borrow them while the list grows.
    pub(super) entries: Vec<Option<Box<Entry<Function>>>>,
    /// The entries that operations can name. Any other is dropped once no call has it.
    pub(super) named_entries: [usize; ENTRIES],
    pub(super) pins: Vec<Pin>,
    pub(super) heap: Arc<Mutex<[usize; HEAP_WORDS]>>,
    pub(super) collectors: [Collector; COLLECTORS],
    pub(super) stack_ids: BTreeMap<usize, StackId>,
    pub(super) parked: BTreeMap<usize, Green>,
    pub(super) outsiders: BTreeMap<usize, Outsider>,
    /// The threads that wait for their turn without blocking.
    pub(super) polling: BTreeSet<usize>,
    pub(super) is_forked: bool,
    pub(super) seen: BTreeSet<Event>,
    /// The bodies whose landing has not been dropped.
    pub(super) landings: BTreeSet<usize>,
    gone: (mpsc::Sender<Gone>, mpsc::Receiver<Gone>),
    last_number: usize,
}

impl World {
    pub(super) fn new(reclaimer: Reclaimer, walker: Walker, setup: Setup) -> Self {
        let (mut config, heap) = (Config::default(), Arc::new(Mutex::new([0; HEAP_WORDS])));
        (config.reclaimer, config.walker) = (reclaimer, walker);
        config.capacity = if setup.is_small { 2 << 10 } else { 1 << 20 };
        config.threshold = setup.has_threshold.then_some(2 * code::LEN);
        (config.evict_parked, config.check_anchors) = (setup.evicts_parked, setup.checks_anchors);
        config.debuggable = setup.is_debuggable;
        config.deadline *= 6;
        config.interrupts = config.interrupts.filter(|_| setup.interrupts);
        config.interrupts.iter_mut().for_each(|it| it.patience = setup.poll_interval / 20);
        let stored = heap.clone();
        config.code_roots = Some(Arc::new(move |keep| {
            stored.lock().unwrap().iter().for_each(|&address| keep(CodeAddr(address)));
        }));
        let cache = CodeCache::new(config).unwrap();
        let mut world = Self {
            reference: Reference::default(),
            setup,
            reclaimer,
            walker,
            other_cache: None,
            bodies: Vec::new(),
            entries: Vec::new(),
            named_entries: [0; _],
            pins: Vec::new(),
            heap,
            collectors: std::array::from_fn(|_| Collector::new(cache.registry())),
            stack_ids: BTreeMap::new(),
            parked: BTreeMap::new(),
            outsiders: BTreeMap::new(),
            polling: BTreeSet::new(),
            is_forked: false,
            seen: BTreeSet::new(),
            landings: BTreeSet::new(),
            gone: mpsc::channel(),
            last_number: code::HOSTS.len(),
            cache,
        };
        world.named_entries = std::array::from_fn(|_| world.new_entry());
        world
    }

    /// For a label, a word or a stack. No host has it as its label.
    pub(super) fn new_number(&mut self) -> usize {
        self.last_number += 1;
        self.last_number
    }

    pub(super) fn new_root(&mut self) -> usize {
        HEAP.start + self.new_number()
    }

    pub(super) fn new_entry(&mut self) -> usize {
        self.entries.push(Some(Box::new(self.cache.entry())));
        self.reference.entries.push(Default::default());
        self.entries.len() - 1
    }

    pub(super) fn entry(&self, entry: usize) -> &Entry<Function> {
        self.entries[entry].as_ref().unwrap()
    }

    pub(super) fn notice(&self, of: Gone) -> Notice {
        Notice(of, self.gone.0.clone())
    }

    pub(super) fn is_precise(&self) -> bool {
        self.walker == Walker::Precise
    }

    pub(super) fn see(&mut self, event: Event, has_happened: bool) {
        self.seen.extend(has_happened.then_some(event));
    }

    /// Whether no stale word, and no call from outside, can keep a body.
    pub(super) fn reads_exactly(&self) -> bool {
        self.is_precise()
            && !self.setup.allocates
            && self.reference.stacks.values().all(|stack| !stack.is_outside())
    }
}

/// Comparisons.
impl World {
    /// Comes after each operation, on a running carrier.
    pub(super) fn settle(&mut self) {
        self.drop_unnamed_entries();
        self.take_notices();
        for entry in 0..self.entries.len() {
            let Some(handle) = &self.entries[entry] else { continue };
            let expected = &mut self.reference.entries[entry];
            assert_eq!(handle.body(), expected.body.map(|it| self.bodies[it].id), "entry {entry}");
            // Which evictable bodies are cold is the library's choice.
            expected.is_cold = expected.is_evictable
                && expected.body.is_some()
                && handle.cell().load()
                    == expected.fallback.map_or(CodeAddr(0), code::host_address);
            self.seen.extend(expected.is_cold.then_some(Event::Cooled));
        }
        // With another walker, the addresses that this leaves on the stack would hide a body that is wrongly let go.
        if self.is_precise() {
            self.try_every_link();
        }
    }

    fn drop_unnamed_entries(&mut self) {
        for entry in (0..self.entries.len()).filter(|it| !self.named_entries.contains(it)) {
            if self.entries[entry].take_if(|_| !self.reference.is_borrowed(entry)).is_some() {
                self.reference.drop_entry(entry);
            }
        }
    }

    /// Fails if the cache has let go of anything that must stay.
    pub(super) fn take_notices(&mut self) {
        for gone in Vec::from_iter(self.gone.1.try_iter()) {
            let reference = &mut self.reference;
            let has_frames = |body| {
                reference.stacks.values().flat_map(|it| it.frames()).any(|it| it.body == body)
            };
            match gone {
                Gone::Body(body) => {
                    assert!(!reference.must_stay().contains(&body), "body {body} was freed in use");
                    let is_abandoned = reference.bodies[body].life == Life::Abandoned;
                    assert!(is_abandoned || self.reclaimer != Reclaimer::Off, "{body} was freed");
                    self.seen.extend(has_frames(body).then_some(Event::Evacuated));
                    self.seen.extend((!is_abandoned).then_some(Event::Freed));
                    reference.bodies[body].is_freed = true;
                }
                Gone::Landing(body) => {
                    assert!(
                        !has_frames(body) && !reference.must_stay().contains(&body),
                        "the landing of body {body} was dropped before its last frame"
                    );
                    self.landings.remove(&body);
                }
                Gone::Range(range) => {
                    assert!(
                        reference.ranges[range] == Range::Freed
                            && !reference.is_pointed_into(range),
                        "range {range} was released in use"
                    );
                    reference.ranges[range] = Range::Owned;
                    self.seen.insert(Event::RangeReleased);
                }
            }
        }
    }

    /// Calls through each link of each body that can run. No cycle goes on meanwhile.
    pub(super) fn try_every_link(&self) {
        for body in self.reference.must_stay() {
            for (door, link) in Door::LINKS.into_iter().zip(self.reference.bodies[body].links) {
                let Some(callee) = self.reference.resolve(link) else { continue };
                let route = Route::new([Step::new(door, 0)], true);
                // SAFETY: it has not been freed, and there is no safepoint before it returns.
                route.take(|| (), |steps| unsafe { code::call(self.bodies[body].address, steps) });
                assert_eq!(
                    [0, 1].map(|step| Marks::in_step(&route.steps()[step])),
                    [Link::Body(body), callee].map(|it| self.marks_of(it)),
                    "{door:?} of body {body} should lead to {link:?}, which is {callee:?}"
                );
            }
        }
    }

    /// Comes after a whole cycle. Fails if that has left anything that must go.
    pub(super) fn check_cycle(&mut self) {
        self.take_notices();
        let reference = &self.reference;
        let left = reference.bodies_that(|it| it.is_retired());
        let may_be_interrupted = self.setup.interrupts && !self.polling.is_empty();
        if self.reads_exactly() && !may_be_interrupted && self.reclaimer != Reclaimer::Off {
            let may_stay = reference.may_stay(self.setup.unwinds);
            let leaked = Vec::from_iter(left.iter().filter(|it| !may_stay.contains(it)));
            assert!(
                leaked.is_empty(),
                "a cycle has left the bodies {leaked:?}, which nothing keeps"
            );
            let has_pads = reference.bodies.iter().enumerate().any(|(body, it)| {
                let mut frames = reference.stacks.values().flat_map(|it| it.frames());
                it.life == Life::Invalidated && (!it.is_freed || frames.any(|it| it.body == body))
            });
            assert!(has_pads || self.cache.stats().pad_bytes == 0, "a cycle has left idle pads");
        }

        for stack in reference.stacks.values() {
            let event =
                if stack.is_outside() { Event::KeptForOutsider } else { Event::KeptByFrame };
            self.seen.extend(stack.frames().any(|it| left.contains(&it.body)).then_some(event));
        }
        let mut callees = reference.must_stay().into_iter().flat_map(|it| reference.callees(it));
        self.seen.extend(callees.any(|it| left.contains(&it)).then_some(Event::KeptByCaller));
        let is_kept = |it| reference.ranges[it] == Range::Freed && reference.is_pointed_into(it);
        self.seen.extend((0..RANGES).any(is_kept).then_some(Event::RangeKept));
    }

    /// What a call of that body or host reports.
    pub(super) fn marks_of(&self, callee: Link) -> Marks {
        match callee {
            Link::Body(body) => {
                let body = &self.reference.bodies[body];
                Marks { label: body.label, word: body.word }
            }
            Link::Host(host) => Marks { label: host as u64, word: 0 },
            Link::Entry(_) => unreachable!("it has been resolved"),
        }
    }

    /// Comes once `frames` have returned, landed or been unwound.
    pub(super) fn check_endings(&mut self, route: &Route, frames: &[Frame], has_thrown: bool) {
        for (step, frame) in route.steps().iter().zip(frames) {
            let ending = step.ending.get();
            let is_allowed = match ending {
                Ending::None => has_thrown,
                Ending::Returned => frame.fate != Fate::Lands,
                Ending::Landed => frame.fate != Fate::Returns,
            };
            assert!(is_allowed, "{frame:?} has ended as {ending:?}");
            assert!(has_thrown || step.root.get() == frame.root, "{frame:?} has a stale root");
            self.see(Event::Landed, ending == Ending::Landed);
        }
    }

    /// Comes when only this thread is left, unattached. With every handle dropped, one cycle must empty the cache. Unless
    /// it `has_clean_stack`, a conservative walk may find the addresses that this thread has had.
    pub(super) fn check_nothing_is_left(&mut self, has_clean_stack: bool) {
        assert!(
            self.reference.stacks.values().all(|it| it.place == Place::On(self.reference.thread))
        );
        self.cache.reclaim().unwrap();
        self.take_notices();
        if self.reclaimer != Reclaimer::Off && (has_clean_stack || !self.setup.allocates) {
            let (reference, stats) = (&self.reference, self.cache.stats());
            assert_eq!(
                reference.bodies_that(|it| !it.is_freed),
                [0_usize; 0],
                "these bodies are left"
            );
            assert_eq!(self.landings, BTreeSet::new(), "these landings are left");
            assert_eq!(reference.ranges, [Range::Owned; RANGES], "a range is left");
            assert_eq!((stats.used_bytes, stats.pad_bytes, stats.summarised_stacks), (0, 0, 0));
        }
    }
}

/// What tells a body or a host's function from any other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Marks {
    label: u64,
    word: u64,
}

impl Marks {
    pub(super) fn in_step(step: &Step) -> Self {
        Self { label: step.label.get(), word: step.word.get() }
    }
}
