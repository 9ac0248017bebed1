//! What one thread or fiber does: anything that it may, at random, and inside its own calls too.

use std::backtrace::Backtrace;
use std::hint::{black_box, spin_loop};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use codecache::roots::{Revisit, Scan, ScanOptions};
use codecache::stackwalk::blocking;
use codecache::{Carrier, Error, Walker};
use fastrand::Rng;

use super::fibers::Fiber;
use super::scene::{ENTRIES, Scene, Table, fact};
use crate::code::{self, Door, Ending, Route, Step};

const MOST_FIBERS: usize = 24;
const MOST_DEPTH: usize = 4;

/// A root is this, plus the number of moves.
const HEAP: usize = 0x7e57 << 48;

pub(super) struct Actor<'a> {
    pub(super) scene: &'static Scene,
    pub(super) random: Rng,
    pub(super) is_attached: bool,
    /// Whether the allocator's walks read its stack.
    pub(super) is_read: bool,
    pub(super) park: Option<&'a dyn Fn()>,
    pub(super) depth: usize,
}

impl Actor<'_> {
    pub(super) fn on_thread(scene: &'static Scene, seed: u64) -> Self {
        Self {
            scene,
            random: Rng::with_seed(seed),
            is_attached: false,
            is_read: true,
            park: None,
            depth: 0,
        }
    }

    pub(super) fn fill_the_scene(&mut self) {
        (0..2 * ENTRIES).for_each(|_| self.publish());
        if self.scene.mode.allocates {
            self.replace_function();
            self.replace_table(new_table());
        }
    }

    pub(super) fn clear_the_scene(self) {
        let scene = self.scene;
        while let Some(fiber) = { scene.fibers.lock().unwrap().pop_front() } {
            let unfinished = fiber.resume(&scene.cache);
            scene.fibers.lock().unwrap().extend(unfinished);
        }
        (0..ENTRIES).for_each(|entry| scene.replace_entry(entry));
        self.set_function(0);
        self.replace_table(ptr::null_mut());
    }

    pub(super) fn live(mut self) {
        let steps = self.random.usize(..100);
        if self.random.u8(..3) == 0 { self.act(steps) } else { self.attached(steps) }
    }

    fn attached(&mut self, steps: usize) {
        let was_attached = std::mem::replace(&mut self.is_attached, true);
        self.scene.cache.attach(|_| self.act(steps)).unwrap();
        self.is_attached = was_attached;
    }

    pub(super) fn act(&mut self, steps: usize) {
        self.depth += 1;
        for _ in (0..steps).take_while(|_| !self.scene.is_ending.load(SeqCst)) {
            self.step();
        }
        self.depth -= 1;
    }

    fn may_keep_addresses(&self) -> bool {
        self.scene.mode.allocates && (self.is_read || self.is_attached)
    }

    fn step(&mut self) {
        let (scene, may_nest) = (self.scene, self.depth < MOST_DEPTH);
        match self.random.u16(..1000) {
            0..330 if may_nest => self.call(),
            330..350 if may_nest => self.attached(3),
            350..380 if may_nest && self.may_keep_addresses() => self.read_table(),
            380..470 if self.depth == 1 || self.park.is_none() => self.resume(),
            470..620 => self.park.iter().for_each(|park| park()),
            620..740 => self.publish(),
            740..780 => self.patch(),
            780..790 => scene.replace_entry(self.random.usize(..ENTRIES)),
            790..795 => _ = scene.entry(self.random.usize(..ENTRIES)).retire(),
            795..825 if scene.is_precise() => self.invalidate(),
            825..840 if scene.mode.allocates => self.replace_function(),
            840..855 if scene.mode.allocates => self.replace_table(new_table()),
            855..865 => _ = scene.cache.reclaim().unwrap(),
            865..885 => _ = scene.cache.advance(Duration::ZERO).unwrap(),
            885..895 if scene.is_precise() => self.collect(),
            895..898 => _ = scene.cache.retained().unwrap(),
            898..905 => {
                let until = Instant::now() + Duration::from_micros(self.random.u64(..300));
                while Instant::now() < until {
                    spin_loop();
                }
            }
            905..915 => blocking(thread::yield_now),
            915..920 => blocking(|| thread::sleep(Duration::from_millis(2))),
            920..923 if scene.mode.unwinds => _ = black_box(Backtrace::force_capture()),
            923 if self.random.bool() => self.fork(),
            _ if self.is_attached => Carrier::current().unwrap().safepoint(),
            _ => {}
        }
    }
}

/// Calls.
impl Actor<'_> {
    fn call(&mut self) {
        let may_call_function =
            self.may_keep_addresses() && self.scene.mode.walker != Walker::Bracketed;
        let (scene, is_attached, random) = (self.scene, self.is_attached, &mut self.random);
        let (index, way) = (random.usize(..ENTRIES), random.u8(..8));
        let is_function = way < 2 && may_call_function;
        let (can_divert, reclaims) = (!is_attached || random.u8(..10) > 0, random.u8(..50) == 0);
        let throws = scene.mode.unwinds && random.u8(..8) == 0;
        let mut doors = Vec::from_iter((0..random.u8(..3)).map(|_| Door::LINKS[random.usize(..4)]));
        doors.push(if random.u8(..10) == 0 { Door::Unlisted } else { Door::Host });
        let (entry, steps) = (scene.entry(index), random.usize(..5));
        let pin = (way == 2 && is_attached).then(|| entry.pin()).flatten();

        // No safepoint comes between this and the call.
        let root = || HEAP + scene.moves.load(SeqCst);
        let step = |&door| {
            let mut step = Step::new(door, root());
            step.reclaims_on_landing = reclaims.then(|| scene.cache.clone());
            step
        };
        let route = Route::new(doors.iter().map(step), can_divert);
        let frames = &route.steps()[..doors.len()];
        let facts = || Vec::from_iter(frames.iter().map(|it| scene.facts(it.label.get())));
        let mut seen = None;
        let work = || {
            let (on_arrival, frees) = (facts(), scene.frees.load(SeqCst));
            self.act(steps);
            scene.calls_past_a_free.fetch_add((scene.frees.load(SeqCst) > frees).into(), SeqCst);
            seen = Some((on_arrival, facts()));
            if throws {
                resume_unwind(Box::new(()));
            }
        };
        let enter = |steps| match (&pin, way) {
            // SAFETY: it is called at once, and the cache's walks read this stack.
            _ if is_function => unsafe { code::call(scene.function.load(SeqCst), steps) },
            (Some(pin), _) => {
                entry
                    .hold_pinned(Carrier::current().unwrap(), pin, |it| it.call((steps,)))
                    .unwrap();
            }
            (None, 3) => codecache::invoke!(entry, steps).unwrap(),
            (None, _) => entry.invoke((steps,)).unwrap(),
        };
        let has_thrown = catch_unwind(AssertUnwindSafe(|| route.take(work, enter))).is_err();

        let is_host = frames[0].label.get() < code::HOSTS.len() as u64;
        let expected = if is_function { ENTRIES } else { index };
        assert!(
            is_host || frames[0].word.get() == expected as u64,
            "a call has reached another's body"
        );
        let Some((on_arrival, on_leaving)) = seen else { return };
        assert_eq!(has_thrown, throws);
        for (at, frame) in frames.iter().enumerate() {
            let (before, after, ending) = (on_arrival[at], on_leaving[at], frame.ending.get());
            let can_land = is_attached
                && after & fact::HAS_LANDING != 0
                && (at + 1 < frames.len() || can_divert && doors[at] == Door::Host);
            let is_invalid =
                scene.mode.is_small || scene.facts(frame.label.get()) & fact::INVALIDATED != 0;
            let must_land =
                can_land && before & fact::INVALIDATED == 0 && after & fact::AWAITED != 0;
            let is_allowed = match ending {
                Ending::Returned => after & fact::FREED == 0 && !must_land,
                Ending::Landed => can_land && is_invalid,
                Ending::None => throws && (after & fact::FREED == 0 || can_land && is_invalid),
            };
            assert!(
                is_allowed,
                "frame {at} of {doors:?}, with the facts {before} and then {after}: {ending:?}"
            );
            assert!(
                !is_attached || throws || reclaims || frame.root.get() == root(),
                "a stale root"
            );
        }
    }

    fn resume(&mut self) {
        let scene = self.scene;
        let mut fibers = scene.fibers.lock().unwrap();
        let is_new = fibers.len() < self.random.usize(..MOST_FIBERS);
        let index = self.random.usize(..fibers.len().max(1));
        let parked = if is_new { None } else { fibers.remove(index) };
        drop(fibers);
        let fiber = parked.unwrap_or_else(|| Fiber::new(scene, self.random.u64(..)));
        let unfinished = fiber.resume(&scene.cache);
        scene.fibers.lock().unwrap().extend(unfinished);
    }

    /// The child takes no lock of the scene, which a lost thread may have.
    fn fork(&self) {
        let cache = &self.scene.cache;
        testkit::fork::join(testkit::fork::fork(), || {
            let (entry, route) =
                (cache.entry::<code::Function>(), Route::new([Step::new(Door::None, 0)], true));
            let mut region = match cache.reserve(code::LEN, 16) {
                Err(Error::Full { .. }) if self.scene.mode.is_small => return,
                outcome => outcome.unwrap(),
            };
            code::write(&mut region);
            // SAFETY: the route takes none of its links.
            unsafe { cache.publish(&entry, region) }.unwrap();
            cache.reclaim().unwrap();
            route.take(|| (), |steps| entry.invoke((steps,))).unwrap();
            assert_eq!(route.steps()[0].ending.get(), Ending::Returned);
        });
    }
}

/// Changes to code.
impl Actor<'_> {
    fn publish(&mut self) {
        let indices =
            Vec::from_iter((0..self.random.u8(1..=2)).map(|_| self.random.usize(..ENTRIES)));
        let entries = Vec::from_iter(indices.iter().map(|&it| self.scene.entry(it)));
        let (mut batch, mut bodies) = (self.scene.cache.batch(), Vec::new());
        for (&index, entry) in indices.iter().zip(&entries) {
            let Some((region, body)) = self.scene.write(index, &mut self.random) else { continue };
            // SAFETY: the body keeps the contract.
            unsafe { batch.add(entry, region) };
            bodies.push(body);
        }
        batch.publish().unwrap();
        bodies.into_iter().for_each(|body| self.scene.remember(body));
    }

    fn patch(&mut self) {
        let Some(body) = self.scene.recent_body(&mut self.random) else { return };
        let (site, target) =
            (body.sites[self.random.usize(..2)], self.scene.target(&mut self.random));
        // SAFETY: every target has a body's type.
        match unsafe { self.scene.cache.patches().point(site, target).apply() } {
            Err(Error::Freed(_)) => {}
            outcome => outcome.unwrap(),
        }
    }

    fn invalidate(&mut self) {
        let Some(body) = self.scene.recent_body(&mut self.random) else { return };
        self.scene.note(body.label, fact::INVALIDATED);
        if self.scene.cache.invalidate(body.id).unwrap() && self.random.bool() {
            self.scene.cache.await_invalidations().unwrap();
            self.scene.note(body.label, fact::AWAITED);
        }
    }

    fn replace_function(&mut self) {
        if let Some((region, _)) = self.scene.write(ENTRIES, &mut self.random) {
            // SAFETY: the body keeps the contract, and `call` the duties.
            self.set_function(unsafe { region.finish() }.unwrap());
        }
    }

    fn set_function(&self, address: usize) {
        if let old @ 1.. = self.scene.function.swap(address, SeqCst) {
            self.scene.cache.free(old).unwrap();
        }
    }
}

/// The heap.
impl Actor<'_> {
    fn collect(&mut self) {
        let (scene, stop) = (self.scene, self.random.bool());
        let mut options = ScanOptions::precise([scene.cache.stack_maps().unwrap()]);
        (options.stop, options.all) = (stop, self.random.bool());
        let collect = |scan: &Scan<'_>| {
            let current = HEAP + scene.moves.fetch_add(stop.into(), SeqCst);
            scan.visit(|stack, roots| {
                for root in roots {
                    assert_eq!(root.value(), current, "a scan has missed this root of {stack:?}");
                    if stop {
                        // SAFETY: it is of this scan, and its frame only reports it.
                        unsafe { scan.set(root, current + 1) };
                    }
                }
                if roots.is_empty() { Revisit::IfItRuns } else { Revisit::NextTime }
            });
        };
        if self.random.bool() {
            scene.cache.reclaim_during(&scene.collector, &options, collect).unwrap();
        } else {
            blocking(|| collect(&scene.collector.scan(&options).unwrap()));
        }
    }

    #[inline(never)]
    fn read_table(&mut self) {
        let table = self.scene.table.load(SeqCst);
        black_box(&table);
        self.act(3);
        // SAFETY: the pointer has been on this stack since it was loaded.
        let words = unsafe { &**black_box(&table) };
        assert!(
            words.iter().all(|it| it.load(SeqCst) == ptr::from_ref(it).addr()),
            "it was released in use"
        );
    }

    fn replace_table(&self, new: *mut Table) {
        let old = self.scene.table.swap(new, SeqCst).expose_provenance();
        let release = move || {
            // SAFETY: `new_table` has made it, and the cache says that nothing points to it.
            let table = unsafe { Box::from_raw(ptr::with_exposed_provenance_mut::<Table>(old)) };
            table.iter().for_each(|word| word.store(0, SeqCst));
            black_box(table);
        };
        if old != 0 {
            self.scene.cache.free_later(old as *const u8, size_of::<Table>(), release).unwrap();
        }
    }
}

fn new_table() -> *mut Table {
    let table = Box::<Table>::default();
    table.iter().for_each(|word| word.store(ptr::from_ref(word).addr(), SeqCst));
    Box::into_raw(table)
}
