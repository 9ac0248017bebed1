//! A collector's scans, and the other ways to ask what is where.

use super::Event;
use super::calls::call_leaf;
use super::reference::{Body, Link, Place};
use super::script::{Scan as Wish, Visits};
use super::world::{HEAP, World};
use codecache::roots::{Revisit, Root, Scan, ScanOptions};
use codecache::stackwalk::{Frame, StackId, blocking};
use codecache::{Carrier, CodeAddr, Holder};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

/// The roots of the stacks that one round of visits has given.
type Given = BTreeMap<usize, Vec<Root>>;

impl World {
    pub(super) fn scan(&mut self, mut wish: Wish) {
        wish.is_conservative |= !self.is_precise();
        wish.stop |= matches!(wish.visits, Visits::Rewound | Visits::AfterResuming);
        let mut options = match wish.is_conservative {
            true => ScanOptions::conservative(),
            false => ScanOptions::precise([self.cache.stack_maps().unwrap()]),
        };
        (options.heap, options.all, options.stop) = (Vec::from([HEAP]), wish.all, wish.stop);
        let (cache, collector) = (self.cache.clone(), self.collectors[wish.collector].clone());
        if wish.with_cycle {
            cache.reclaim_during(&collector, &options, |scan| self.collect(wish, scan)).unwrap();
            self.check_cycle();
        } else {
            blocking(|| self.collect(wish, &collector.scan(&options).unwrap()));
        }
    }

    fn collect(&mut self, wish: Wish, scan: &Scan<'_>) {
        let due = self.reference.stacks_that(|stack| match stack.place {
            Place::On(_) => true,
            Place::Parked => wish.all || stack.is_owed[wish.collector],
            Place::OutsideThread | Place::OutsideFiber => false,
        });
        let mut given = Given::new();
        match wish.visits {
            Visits::Never => return,
            Visits::OnDemand => {
                scan.visit_running(|stack, roots| _ = self.take(wish, stack.id, roots, &mut given));
                for id in Vec::from_iter(self.parked.values().map(|fiber| fiber.id())) {
                    let visitor = |roots: &[Root]| _ = self.take(wish, id, roots, &mut given);
                    assert!(scan.visit_parked(id, visitor), "{id} is parked");
                }
            }
            Visits::Once | Visits::Rewound => self.visit(wish, scan, &mut given, None),
            Visits::AfterResuming => {
                scan.resume_carriers();
                self.visit(wish, scan, &mut given, None);
            }
            Visits::PanicAt(count) => {
                let _ = catch_unwind(AssertUnwindSafe(|| {
                    self.visit(wish, scan, &mut given, Some(count))
                }));
                self.visit(wish, scan, &mut given, None);
            }
        }
        let missed = Vec::from_iter(due.iter().filter(|it| !given.contains_key(it)));
        assert!(missed.is_empty(), "a scan has missed the stacks {missed:?}");
        self.see(Event::StackSkipped, self.parked.keys().any(|it| !given.contains_key(it)));

        if wish.stop && !wish.is_conservative && wish.visits != Visits::AfterResuming {
            self.move_roots(scan, &given);
        }
        if wish.visits == Visits::Rewound {
            let mut again = Given::new();
            scan.rewind();
            self.visit(wish, scan, &mut again, None);
            let is_missed =
                |(stack, roots): (_, &Vec<Root>)| !roots.is_empty() && !again.contains_key(stack);
            assert!(!given.iter().any(is_missed), "a rewound scan has missed a stack");
        }
    }

    /// With a count, the visitor panics once it has been given that many stacks and one more.
    fn visit(&mut self, wish: Wish, scan: &Scan<'_>, given: &mut Given, panic_at: Option<usize>) {
        scan.visit(|stack, roots| {
            let panics = panic_at == Some(given.len());
            let Some(stack) = self.take(wish, stack.id, roots, given) else {
                return Revisit::IfItRuns;
            };
            let is_wanted_again = panics || wish.again == Some(stack % 2);
            self.reference.stack(stack).is_owed[wish.collector] = is_wanted_again;
            if panics {
                resume_unwind(Box::new(()));
            }
            if is_wanted_again { Revisit::NextTime } else { Revisit::IfItRuns }
        });
    }

    /// Checks the roots of one stack, and gives its number if the reference has it.
    fn take(&self, wish: Wish, id: StackId, roots: &[Root], given: &mut Given) -> Option<usize> {
        let stack = self.number_of(id);
        let expected = stack.map_or(Vec::new(), |it| self.reference.stacks[&it].roots());
        let mut found = Vec::from_iter(roots.iter().map(Root::value));
        found.sort_unstable();
        let agrees = match wish.is_conservative {
            true => expected.iter().all(|root| found.contains(root)),
            false => expected == found,
        };
        assert!(agrees, "stack {stack:?} has the roots {expected:x?}, and a scan gave {found:x?}");
        assert!(given.insert(stack?, roots.to_vec()).is_none(), "stack {stack:?} was given twice");
        stack
    }

    fn number_of(&self, id: StackId) -> Option<usize> {
        self.reference.stacks.keys().copied().find(|it| self.stack_ids.get(it) == Some(&id))
    }

    fn move_roots(&mut self, scan: &Scan<'_>, given: &Given) {
        for (&stack, root) in
            given.iter().flat_map(|(stack, roots)| roots.iter().map(move |it| (stack, it)))
        {
            let moved = self.new_root();
            // SAFETY: it is of this scan, and its frame only reports it.
            unsafe { scan.set(root, moved) };
            self.reference.stack(stack).move_root(root.value(), moved);
            self.seen.insert(Event::RootMoved);
        }
    }
}

/// Questions that change nothing.
impl World {
    pub(super) fn inspect(&mut self) {
        // It comes first, since it finishes a cycle that slices have left.
        let retained = self.cache.retained().unwrap();
        self.take_notices();
        let (reference, own) = (&self.reference, self.cache.code_range());
        let retained = retained.iter().filter(|it| own.contains(&it.location.start));
        let retained =
            BTreeMap::from_iter(retained.map(|it| (it.location.tag as usize, &it.holders)));
        assert_eq!(
            Vec::from_iter(retained.keys().copied()),
            reference.bodies_that(Body::is_retired)
        );
        let must_stay = reference.must_stay();
        for (body, holders) in retained {
            let pins = reference.pins.iter().filter(|&&it| it == body).count();
            assert!(pins == 0 || holders.contains(&Holder::Pins(pins)), "body {body}: {holders:?}");
            assert!(!holders.is_empty() || !must_stay.contains(&body), "body {body} has a holder");
        }

        self.check_bodies();
        self.check_pins();
        self.try_every_link();
        if self.is_precise() && self.polling.is_empty() {
            self.check_frames();
        }
        assert!(self.cache.missing_anchors().is_empty(), "every call has an anchor");
    }

    fn check_bodies(&self) {
        let mut words = Vec::new();
        for (number, (body, handles)) in self.reference.bodies.iter().zip(&self.bodies).enumerate()
        {
            if let Some(data) = handles.data.filter(|_| body.is_published()) {
                // SAFETY: it lives as long as the body.
                assert_eq!(unsafe { *std::ptr::with_exposed_provenance::<usize>(data) }, number);
            }
            let found = self.cache.lookup(CodeAddr(handles.address)).map(|it| it.body);
            assert_eq!(found == Some(handles.id), body.is_published(), "{body:?} is at {found:?}");
            words.extend(body.is_published().then_some((handles.word, body.word)));
        }
        let in_order = |mut words: Vec<(_, u64)>| {
            words.sort_unstable_by_key(|&(_, value)| value);
            words
        };
        let mut words = in_order(words);
        assert_eq!(in_order(self.cache.heap_words().unwrap()), words);
        let younger = words.split_off(words.len() / 2);
        let nursery = younger.first().map_or(0, |&(_, value)| value as usize)..usize::MAX;
        assert_eq!(in_order(self.cache.heap_words_in(&[nursery]).unwrap()), younger);

        for (entry, handle) in self.entries.iter().enumerate() {
            let versions =
                self.reference.bodies_that(|it| it.is_published() && it.entry == Some(entry));
            assert!(
                handle.as_ref().is_none_or(|it| it.versions() == versions.len()),
                "entry {entry}"
            );
        }
        // Foreign ranges count as bodies too.
        if !self.setup.allocates {
            let (stats, count) =
                (self.cache.stats(), |test| self.reference.bodies_that(test).len() as u64);
            let tests: [fn(&Body) -> bool; 2] = [Body::is_published, Body::is_retired];
            assert_eq!(
                [stats.installed, stats.retired].map(|it| it - stats.freed),
                tests.map(count)
            );
        }
    }

    fn check_pins(&self) {
        for (pin, &body) in self.pins.iter().zip(&self.reference.pins) {
            let entry = self.reference.bodies[body].entry.and_then(|it| self.entries[it].as_ref());
            let Some(entry) = entry else { continue };
            let carrier = Carrier::current().unwrap();
            let reached =
                call_leaf(|steps| entry.hold_pinned(carrier, pin, |it| it.call((steps,))));
            assert_eq!(reached, Some(self.marks_of(Link::Body(body))), "a pin of body {body}");
        }
    }

    /// A frame that has been diverted has its body's tag too.
    fn check_frames(&self) {
        let (mut options, mut walked) = (self.cache.walk_options(), BTreeSet::new());
        options.interrupts = options.interrupts.filter(|_| self.setup.allocates);
        let walk = self.cache.registry().walk_all_stack_frames(&options, |stack, frames| {
            let Some(stack) = self.number_of(stack.id) else { return ControlFlow::Continue(()) };
            let tags = frames.iter().filter_map(|frame| match frame {
                Frame::Return(to) => Some(self.cache.lookup(to.call_site()).unwrap().tag as usize),
                _ => None,
            });
            let expected = self.reference.stacks[&stack].frames().rev().map(|frame| frame.body);
            assert_eq!(
                Vec::from_iter(tags),
                Vec::from_iter(expected),
                "the frames of stack {stack}"
            );
            assert!(walked.insert(stack), "stack {stack} was walked twice");
            ControlFlow::Continue(())
        });
        walk.unwrap();
        assert_eq!(Vec::from_iter(walked), self.reference.stacks_that(|it| !it.is_outside()));
    }
}
