//! The operations that return at once, each made to the cache and to the reference.

use super::Event;
use super::reference::{Body, Life, Link, Place, Range};
use super::script::{Aim, Change, ENTRIES, NewBody, Nth, RANGES, Which};
use super::world::{Gone, Handles, World, pieces};
use crate::code::{self, Door, LAYOUT};
use codecache::{BodyId, Carrier, CodeAddr, CodeCache, Config, Error, Reclaimer, Region, Target};
use std::collections::BTreeSet;
use std::time::Duration;

impl World {
    pub(super) fn apply(&mut self, change: Change) {
        let named = self.named_entries;
        match change {
            Change::Publish(bodies) => self.publish(&bodies),
            Change::Abandon(bodies) => {
                for (body, _region) in self.write(&bodies) {
                    self.reference.bodies[body].life = Life::Abandoned;
                }
            }
            Change::Retire(which) => {
                let Some(body) = self.choose(which) else { return };
                assert_eq!(self.cache.retire(self.bodies[body].id), self.reference.retire(body));
            }
            Change::RetireEntry(entry) => {
                let body = self.reference.entries[named[entry]].body;
                assert_eq!(self.entry(named[entry]).retire(), body.map(|it| self.bodies[it].id));
                body.inspect(|&body| _ = self.reference.retire(body));
            }
            Change::Free(nth) => {
                let functions =
                    self.reference.bodies_that(|it| it.is_published() && it.entry.is_none());
                nth.of(functions).inspect(|&body| self.free(body));
            }
            Change::DropEntry(entry) => self.named_entries[entry] = self.new_entry(),
            Change::SetFallback { entry, host } => {
                // SAFETY: a host's function has a body's type.
                unsafe { self.entry(named[entry]).set_fallback(code::host_address(host)) };
                self.reference.entries[named[entry]].fallback = Some(host);
            }
            Change::SetEvictable(entry, is_evictable) => {
                self.entry(named[entry]).set_evictable(is_evictable);
                self.reference.entries[named[entry]].is_evictable = is_evictable;
            }
            Change::Revive(entry) => {
                let (body, entry) =
                    (self.reference.entries[named[entry]].body, self.entry(named[entry]));
                let address = body.map(|it| CodeAddr(self.bodies[it].address));
                assert_eq!(entry.revive(), address);
                assert!(address.is_none_or(|it| entry.cell().load() == it), "it is still cold");
            }
            Change::Pin(which) => {
                let Some(body) = self.choose(which) else { return };
                let pin = self.cache.pin(self.bodies[body].id).ok();
                assert_eq!(pin.is_some(), self.reference.bodies[body].is_callable(), "body {body}");
                self.reference.pins.extend(pin.is_some().then_some(body));
                self.pins.extend(pin);
            }
            Change::PinEntry(entry) => {
                let (body, pin) =
                    (self.reference.entries[named[entry]].body, self.entry(named[entry]).pin());
                assert_eq!(pin.as_ref().map(|it| it.body()), body.map(|it| self.bodies[it].id));
                self.reference.pins.extend(body);
                self.pins.extend(pin);
            }
            Change::Unpin(nth) => {
                let Some(pin) = nth.of(0..self.pins.len()) else { return };
                self.pins.remove(pin);
                self.reference.pins.remove(pin);
            }
            Change::Store { word, entry } => {
                let body = self.reference.entries[named[entry]].body;
                self.reference.heap[word] = body;
                self.heap.lock().unwrap()[word] = body.map_or(0, |it| self.bodies[it].address);
                body.inspect(|&it| self.cache.note_stored(CodeAddr(self.bodies[it].address)));
            }
            Change::Point { body, site, aim } => {
                self.choose(body).inspect(|&body| self.point(body, site, aim));
            }
            Change::SetWord(which) => {
                let Some(body) = self.choose(which) else { return };
                let word = self.new_number() as u64;
                // SAFETY: the body only reports it.
                unsafe { self.cache.patches().set(self.bodies[body].word, word).apply() }.unwrap();
                self.reference.bodies[body].word = word;
            }
            Change::Rewrite(nth) => {
                nth.of(self.reference.bodies_that(Body::is_callable))
                    .inspect(|&it| self.rewrite(it));
            }
            Change::Invalidate(all) => {
                let bodies = Vec::from_iter(all.into_iter().filter_map(|it| self.choose(it)));
                let outcome = match Vec::from_iter(bodies.iter().map(|&it| self.bodies[it].id))[..]
                {
                    [one] => self.cache.invalidate(one).map(usize::from),
                    ref all => self.cache.invalidate_all(all),
                };
                self.check_invalidation(&bodies, outcome);
            }
            Change::InvalidateEntry(entry) => {
                let versions = self.reference.bodies_that(|it| it.entry == Some(named[entry]));
                self.check_invalidation(&versions, self.entry(named[entry]).invalidate());
            }
            Change::AwaitInvalidations => self.await_invalidations(),
            Change::Adopt(range) => self.adopt(range),
            Change::FreeLater(range) => self.free_later(range),
            Change::CallFromOutside { call, on_fiber } => self.call_from_outside(&call, on_fiber),
            Change::PointFromOutside { range, place, on_fiber } => {
                self.point_from_outside(range, place, on_fiber);
            }
            Change::Dismiss(nth) => {
                let Some(stack) = nth.of(self.outsiders.keys().copied()) else { return };
                self.outsiders.remove(&stack).unwrap().dismiss();
                self.reference.stacks.remove(&stack);
            }
            Change::DropFiber(nth) => {
                let Some(fiber) = nth.of(self.parked.keys().copied()) else { return };
                self.parked.remove(&fiber);
                self.reference.stacks.remove(&fiber);
            }
            Change::Safepoint => Carrier::current().unwrap().safepoint(),
            Change::Reclaim => {
                self.cache.reclaim().unwrap();
                self.check_cycle();
            }
            Change::Advance => _ = self.cache.advance(Duration::ZERO).unwrap(),
            Change::OtherCycle(true) => _ = self.other_cache().reclaim().unwrap(),
            Change::OtherCycle(false) => _ = self.other_cache().advance(Duration::ZERO).unwrap(),
            Change::Scan(scan) => self.scan(scan),
            Change::Inspect => self.inspect(),
        }
    }

    /// Lets go of every body and range, once no stack is inside anything.
    pub(super) fn drop_every_handle(&mut self) {
        self.pins.clear();
        self.reference.pins.clear();
        (*self.heap.lock().unwrap(), self.reference.heap) = Default::default();
        (0..ENTRIES).for_each(|entry| self.apply(Change::DropEntry(entry)));
        for function in
            self.reference.bodies_that(|it| it.life == Life::Current && it.entry.is_none())
        {
            self.free(function);
        }
        (0..RANGES).for_each(|range| self.free_later(range));
    }

    fn choose(&self, which: Which) -> Option<usize> {
        let frames = self.reference.stacks.values().flat_map(|stack| stack.frames());
        match which {
            Which::Any(nth) => nth.of(self.reference.bodies_that(|it| it.life != Life::Abandoned)),
            Which::Live(nth) => nth.of(self.reference.must_stay()),
            Which::Entered(nth) => nth.of(BTreeSet::from_iter(frames.map(|frame| frame.body))),
        }
    }

    fn other_cache(&mut self) -> &CodeCache {
        self.other_cache.get_or_insert_with(|| {
            let mut config = Config::default();
            (config.capacity, config.registry) =
                (Config::MIN_CAPACITY, Some(self.cache.registry().clone()));
            (config.deadline, config.interrupts) = (self.cache.registry().deadline(), None);
            CodeCache::new(config).unwrap()
        })
    }

    fn free(&mut self, function: usize) {
        let outcome = self.cache.free(self.bodies[function].address as *const u8);
        assert_eq!(outcome.is_ok(), self.reference.retire(function), "{outcome:?}");
    }

    fn rewrite(&mut self, body: usize) {
        let label = self.new_number() as u64;
        let place = self.bodies[body].address + code::LABEL;
        let rewrite = self.cache.rewrite(place as *const u8, size_of::<u64>()).unwrap();
        // SAFETY: it is an aligned word of the body, which no thread is running.
        unsafe { rewrite.as_mut_ptr().cast::<u64>().write(label) };
        rewrite.finish().unwrap();
        self.reference.bodies[body].label = label;
    }
}

/// Writing and linking.
impl World {
    fn publish(&mut self, bodies: &[NewBody]) {
        let written = self.write(bodies);
        let (mut batch, mut order) = (self.cache.batch(), Vec::new());
        for (body, region) in written {
            match self.reference.bodies[body].entry {
                // SAFETY: the body keeps the contract, and no route is taken until all have been published.
                Some(entry) => _ = unsafe { batch.add(self.entry(entry), region) },
                // SAFETY: the same.
                None => _ = unsafe { region.finish::<usize>() }.unwrap(),
            }
            order.push(body);
        }
        batch.publish().unwrap();
        order.into_iter().for_each(|body| self.reference.publish(body));
    }

    /// Those that there is room for. They may lead to each other.
    fn write(&mut self, bodies: &[NewBody]) -> Vec<(usize, Region)> {
        let reserved = Vec::from_iter(bodies.iter().filter_map(|it| Some((it, self.reserve(it)?))));
        let link = |(new, (body, mut region)): (&NewBody, (usize, Region))| {
            let mut aim = Aim::Host(0);
            for (door, next) in Door::LINKS.into_iter().zip(new.links) {
                aim = if matches!(next, Aim::Same) { aim } else { next };
                self.reference.bodies[body].links[door as usize] =
                    self.link(body, &mut region, door, aim);
            }
            (body, region)
        };
        reserved.into_iter().map(link).collect()
    }

    fn reserve(&mut self, new: &NewBody) -> Option<(usize, Region)> {
        let invalidated = self.cache.stats().invalidated;
        let len = code::LEN + new.padding;
        assert!(self.cache.admit().is_some() || self.setup.is_small, "there is room");
        let reserved = self.cache.reserve(if new.is_elaborate { len + 100 } else { len }, 16);
        self.follow_evictions(invalidated);
        let mut region = match reserved {
            Err(Error::Full { .. }) if self.setup.is_small => return None,
            outcome => outcome.unwrap(),
        };

        let (body, [label, word]) = (self.bodies.len(), [(); 2].map(|()| self.new_number() as u64));
        let data = new.is_elaborate.then(|| {
            region.bytes_mut().unwrap().fill(0);
            region.truncate(len);
            let data = region.data(size_of::<usize>(), 8).unwrap().cast::<usize>();
            // SAFETY: it is the body's own.
            assert_eq!(unsafe { data.replace(body) }, 0, "new data is zero");
            data.as_ptr().expose_provenance()
        });
        code::write(&mut region);
        region.write(code::LABEL, [label, word].map(u64::to_ne_bytes).as_flattened()).unwrap();
        region.tag(body as u64);
        region.attach(self.notice(Gone::Body(body)));
        let lands = new.lands && self.is_precise();
        if self.is_precise() {
            code::declare_stack_maps(&mut region);
        }
        if lands {
            let mut landing = code::landing(body as u64);
            landing.attach(self.notice(Gone::Landing(body)));
            if new.landing_replaces_frame {
                landing.replaces_frame();
            }
            region.land_at(landing).unwrap();
            self.landings.insert(body);
        }
        if self.setup.unwinds {
            region.describe(code::unwindable(region.address()));
        }
        self.bodies.push(Handles {
            id: region.body(),
            address: region.address().0,
            sites: Vec::new(),
            word: region.heap_word(code::WORD).unwrap(),
            data,
        });
        let entry = new.entry.or((!self.setup.allocates).then_some(body % ENTRIES));
        self.reference.bodies.push(Body {
            life: Life::Reserved,
            is_freed: false,
            entry: entry.map(|it| self.named_entries[it]),
            lands,
            links: [Link::Host(0); _],
            label,
            word,
        });
        Some((body, region))
    }

    /// What a full cache retires or invalidates is its own choice, among the bodies for which it has leave.
    fn follow_evictions(&mut self, invalidated_before: u64) {
        let may_evict = self.setup.is_small && self.reclaimer != Reclaimer::Off;
        for entry in 0..self.entries.len() {
            let expected = &self.reference.entries[entry];
            if let Some(body) = expected.body.filter(|_| may_evict && expected.is_evictable)
                && self.entries[entry].as_ref().is_some_and(|it| !it.has_body())
            {
                self.reference.retire(body);
                self.seen.insert(Event::Evicted);
            }
        }
        if self.cache.stats().invalidated != invalidated_before {
            assert!(may_evict && self.setup.evicts_parked, "a body was invalidated unasked");
            for body in self.reference.bodies_that(Body::is_retired) {
                if self.cache.pin(self.bodies[body].id).is_err() {
                    self.reference.invalidate(body);
                }
            }
            self.reference.divert(|_| false);
        }
        self.take_notices();
    }

    fn link(&mut self, body: usize, region: &mut Region, door: Door, aim: Aim) -> Link {
        let (link, target) = self.target(aim, Body::is_callable);
        let (offset, word, link) = match (door, link) {
            (Door::FirstSite | Door::SecondSite, _) => {
                let (site, veneer) = code::site(door as usize);
                self.bodies[body].sites.push(region.call_site(site, veneer, target).unwrap());
                return link;
            }
            (Door::Direct, Link::Body(callee)) => {
                (code::DIRECT, region.calls(self.bodies[callee].id).unwrap().0, link)
            }
            (Door::Direct, _) => (code::DIRECT, code::host_address(0).0, Link::Host(0)),
            (_, Link::Entry(entry)) => {
                (code::CELL, region.calls_through(self.entry(entry)).expose_provenance(), link)
            }
            _ => (code::CELL, (&raw const code::HOSTS[1]).expose_provenance(), Link::Host(1)),
        };
        region.write(offset, &word.to_ne_bytes()).unwrap();
        link
    }

    fn target(&self, aim: Aim, is_candidate: impl Fn(&Body) -> bool) -> (Link, Target) {
        let host = |host| (Link::Host(host), Target::Host(code::host_address(host)));
        let body = |nth: Nth, target: fn(BodyId) -> Target| {
            let body = nth.of(self.reference.bodies_that(&is_candidate));
            body.map_or(host(0), |body| (Link::Body(body), target(self.bodies[body].id)))
        };
        match aim {
            Aim::Host(index) => host(index),
            Aim::Same => host(1),
            Aim::Entry(entry) => {
                let entry = self.named_entries[entry];
                (Link::Entry(entry), self.entry(entry).into())
            }
            Aim::Body(nth) => body(nth, Target::Body),
            Aim::Within(nth) => body(nth, |it| Target::Within(it, LAYOUT.second_entrance)),
        }
    }

    fn point(&mut self, body: usize, site: usize, aim: Aim) {
        let (link, target) = self.target(aim, |it| it.life != Life::Abandoned);
        // SAFETY: every target has a body's type.
        let outcome =
            unsafe { self.cache.patches().point(self.bodies[body].sites[site], target).apply() };
        if matches!(link, Link::Body(it) if !self.reference.bodies[it].is_callable()) {
            assert!(matches!(outcome, Err(Error::Freed(_))), "{link:?} gave {outcome:?}");
        } else {
            outcome.unwrap();
            self.reference.bodies[body].links[site] = link;
        }
    }
}

/// Invalidation.
impl World {
    fn check_invalidation(&mut self, bodies: &[usize], outcome: Result<usize, Error>) {
        if !self.is_precise() {
            return assert!(matches!(outcome, Err(Error::NotPrecise(_))), "{outcome:?}");
        }
        let count = bodies.iter().filter(|&&body| self.reference.invalidate(body)).count();
        assert_eq!(outcome.unwrap(), count, "of the bodies {bodies:?}");
        let own = Place::On(self.reference.thread);
        self.reference.divert(|place| place == own);
    }

    fn await_invalidations(&mut self) {
        let runnable = self.cache.await_invalidations().unwrap();
        self.take_notices();
        self.reference.divert(|_| true);
        let reference = &self.reference;
        let invalidated = |bodies: BTreeSet<usize>| {
            let bodies =
                bodies.into_iter().filter(|&it| reference.bodies[it].life == Life::Invalidated);
            BTreeSet::from_iter(bodies.map(|it| self.bodies[it].id))
        };
        // A retired caller counts until a cycle has freed it.
        let mut callers = reference.bodies_that(Body::is_callable);
        callers.extend(reference.may_stay(false));
        let (least, most) =
            (invalidated(reference.must_stay()), invalidated(reference.with_callees(callers)));
        let runnable = BTreeSet::from_iter(runnable);
        assert!(least.is_subset(&runnable), "{least:?} can run, and it names {runnable:?}");
        assert!(
            runnable.is_subset(&most) || !self.reads_exactly(),
            "it names {runnable:?}, and at most {most:?} can run"
        );
    }
}

/// Foreign memory.
impl World {
    fn release(&self, range: usize) -> impl FnOnce() + use<> {
        let notice = self.notice(Gone::Range(range));
        move || drop(notice)
    }

    fn adopt(&mut self, range: usize) {
        if self.setup.allocates && self.reference.ranges[range] == Range::Owned {
            // SAFETY: there is no symbol.
            unsafe { self.cache.adopt(&pieces(range), None, self.release(range)) }.unwrap();
            self.reference.ranges[range] = Range::Adopted;
        }
    }

    fn free_later(&mut self, range: usize) {
        let [first, last] = pieces(range);
        match self.reference.ranges[range] {
            Range::Owned if self.setup.allocates => {
                let len = last.end.addr() - first.start.addr();
                self.cache.free_later(first.start, len, self.release(range)).unwrap();
            }
            Range::Adopted => self.cache.free(first.start).unwrap(),
            Range::Owned | Range::Freed => return,
        }
        self.reference.ranges[range] = Range::Freed;
    }
}
