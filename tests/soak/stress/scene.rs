//! What the threads share. No lock here is held across a safepoint.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicUsize};
use std::time::Duration;

use codecache::roots::Collector;
use codecache::{BodyId, CallSite, CodeCache, Config, Entry, Error, Region, Target, Walker};
use fastrand::Rng;

use super::Mode;
use super::fibers::Fiber;
use crate::code::{self, Function};

pub(super) const ENTRIES: usize = 6;
const RECENT_BODIES: usize = 12;
/// Far more than a round publishes.
const MOST_BODIES: usize = 1 << 23;

/// What is known of a body. Each bit is only ever set.
pub(super) mod fact {
    pub(crate) const HAS_LANDING: u8 = 1;
    /// From just before the call that invalidates it.
    pub(crate) const INVALIDATED: u8 = 2;
    /// From just after that has been awaited.
    pub(crate) const AWAITED: u8 = 4;
    pub(crate) const FREED: u8 = 8;
}

#[derive(Clone, Copy)]
pub(super) struct Body {
    pub(super) id: BodyId,
    pub(super) label: u64,
    pub(super) sites: [CallSite; 2],
}

/// Foreign memory. Each word is its own address, until it is released.
pub(super) type Table = [AtomicUsize; 8];

pub(super) struct Scene {
    pub(super) mode: Mode,
    pub(super) cache: CodeCache,
    pub(super) collector: Collector,
    /// How often the roots have been moved. Each of them says so too.
    pub(super) moves: AtomicUsize,
    pub(super) entries: [Mutex<Entry<Function>>; ENTRIES],
    /// The address of an allocator's function.
    pub(super) function: AtomicUsize,
    pub(super) table: AtomicPtr<Table>,
    pub(super) fibers: Mutex<VecDeque<Fiber>>,
    pub(super) is_ending: AtomicBool,
    pub(super) frees: AtomicUsize,
    pub(super) calls_past_a_free: AtomicUsize,
    recent: Mutex<VecDeque<Body>>,
    /// By label.
    facts: Box<[AtomicU8]>,
    next_label: AtomicUsize,
}

struct Freed(&'static Scene, u64);

impl Drop for Freed {
    fn drop(&mut self) {
        self.0.note(self.1, fact::FREED);
        self.0.frees.fetch_add(1, SeqCst);
    }
}

impl Scene {
    pub(super) fn new(mode: Mode) -> Result<Self, Error> {
        let mut config = Config::default();
        (config.reclaimer, config.walker) = (mode.reclaimer, mode.walker);
        config.capacity = if mode.is_small { 12 << 10 } else { 16 << 20 };
        (config.evict_parked, config.threshold) = (mode.is_small, Some(4 << 10));
        config.deadline *= 6;
        config.interrupts.iter_mut().for_each(|it| it.patience = Duration::from_micros(100));
        let cache = CodeCache::new(config)?;
        Ok(Self {
            mode,
            collector: Collector::new(cache.registry()),
            moves: 0.into(),
            entries: std::array::from_fn(|_| Mutex::new(new_entry(&cache))),
            function: 0.into(),
            table: AtomicPtr::default(),
            fibers: Mutex::default(),
            is_ending: false.into(),
            frees: 0.into(),
            calls_past_a_free: 0.into(),
            recent: Mutex::default(),
            facts: (0..MOST_BODIES).map(|_| 0.into()).collect(),
            next_label: code::HOSTS.len().into(),
            cache,
        })
    }

    pub(super) fn is_precise(&self) -> bool {
        self.mode.walker == Walker::Precise
    }

    pub(super) fn facts(&self, label: u64) -> u8 {
        self.facts[label as usize].load(SeqCst)
    }

    pub(super) fn note(&self, label: u64, fact: u8) {
        self.facts[label as usize].fetch_or(fact, SeqCst);
    }

    pub(super) fn bodies_left(&self) -> usize {
        self.next_label.load(SeqCst) - code::HOSTS.len() - self.frees.load(SeqCst)
    }

    pub(super) fn entry(&self, index: usize) -> Entry<Function> {
        self.entries[index].lock().unwrap().clone()
    }

    pub(super) fn replace_entry(&self, index: usize) {
        let new = new_entry(&self.cache);
        let _dropped_outside_the_lock =
            std::mem::replace(&mut *self.entries[index].lock().unwrap(), new);
    }

    /// It may have been freed.
    pub(super) fn recent_body(&self, random: &mut Rng) -> Option<Body> {
        random.choice(self.recent.lock().unwrap().iter()).copied()
    }

    /// For a body that has been published.
    pub(super) fn remember(&self, body: Body) {
        let mut recent = self.recent.lock().unwrap();
        recent.push_front(body);
        recent.truncate(RECENT_BODIES);
    }

    pub(super) fn target(&self, random: &mut Rng) -> Target {
        match (random.u8(..8), self.recent_body(random)) {
            (0, Some(body)) => body.id.into(),
            (1 | 2, _) => Target::Host(code::host_address(1)),
            _ => (&self.entry(random.usize(..ENTRIES))).into(),
        }
    }

    /// A body whose word is `word`, unless the cache is full.
    pub(super) fn write(&'static self, word: usize, random: &mut Rng) -> Option<(Region, Body)> {
        let mut region = match self.cache.reserve(code::LEN + random.usize(..200), 16) {
            Err(Error::Full { .. }) if self.mode.is_small => return None,
            outcome => outcome.unwrap(),
        };
        let label = self.next_label.fetch_add(1, SeqCst) as u64;
        region.attach(Freed(self, label));
        region.tag(label);
        code::write(&mut region);
        let callee = self.recent_body(random).filter(|_| random.u8(..6) == 0);
        let direct =
            callee.and_then(|it| region.calls(it.id).ok()).unwrap_or(code::host_address(0));
        let cell = region.calls_through(&self.entry(random.usize(..ENTRIES))).expose_provenance();
        for (offset, word) in [
            (code::LABEL, label as usize),
            (code::WORD, word),
            (code::DIRECT, direct.0),
            (code::CELL, cell),
        ] {
            region.write(offset, &word.to_ne_bytes()).unwrap();
        }
        let sites = [0, 1].map(code::site).map(|(site, veneer)| {
            match region.call_site(site, veneer, self.target(random)) {
                Err(Error::Freed(_)) => {
                    region.call_site(site, veneer, Target::Host(code::host_address(0)))
                }
                outcome => outcome,
            }
            .unwrap()
        });
        if self.is_precise() {
            code::declare_stack_maps(&mut region);
        }
        if self.is_precise() && random.u8(..8) > 0 {
            region.land_at(code::landing(label)).unwrap();
            self.note(label, fact::HAS_LANDING);
        }
        if self.mode.unwinds {
            region.describe(code::unwindable(region.address()));
        }
        let id = region.body();
        Some((region, Body { id, label, sites }))
    }
}

/// With a fallback, so that every link can be taken at any time.
fn new_entry(cache: &CodeCache) -> Entry<Function> {
    let entry = cache.entry();
    // SAFETY: a host's function has a body's type.
    unsafe { entry.set_fallback(code::host_address(0)) };
    entry.set_evictable(true);
    entry
}
