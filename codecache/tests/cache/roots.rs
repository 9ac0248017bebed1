//! A collector's scans of the stacks.

use crate::support::*;
use codecache::roots::{Collector, MapSlot, Revisit, Root, Scan, ScanOptions};
use codecache::stackwalk::signal::Signal;
use codecache::stackwalk::{self, Anchor, Interrupts, StackId, StackState, blocking};
use codecache::{CodeCache, Entry, Error, Landing, Reclaimer, Region, Walker};
use continuations::{Channel, Scheduler, SchedulerConfig};
use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::hint::black_box;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use testkit::landing::{LandingHost, landing, with_arguments};

/// No real word lies here.
const HEAP: Range<usize> = 0x5eed_0000_0000_0000..0x5eee_0000_0000_0000;

/// Runs `work` inside a frame with a reference to `object`, and says which object that is afterwards.
#[inline(never)]
fn holding(object: usize, work: impl FnOnce()) -> usize {
    let references = [Cell::new(HEAP.start + black_box(object + 1))];
    testkit::anchored(Anchor::roots(&references), work);
    references[0].get() - HEAP.start - 1
}

/// A coroutine that holds `object` for ever.
fn holder(cache: &CodeCache, object: usize) -> Green {
    let mut green = Green::new(cache.registry(), move |park| {
        _ = holding(object, || {
            loop {
                park()
            }
        })
    });
    run(cache, &mut green);
    green
}

fn run(cache: &CodeCache, green: &mut Green) {
    assert!(!cache.attach(|_| green.resume()).unwrap());
}

fn within_the_heap(mut options: ScanOptions, stop: bool) -> ScanOptions {
    options.heap = std::iter::once(HEAP.start + 1..HEAP.end).collect();
    options.stop = stop;
    options.deadline *= 20;
    options
}

fn each_kind() -> impl Iterator<Item = ScanOptions> {
    let kinds = [ScanOptions::conservative(), ScanOptions::precise([])];
    kinds.into_iter().flat_map(|kind| [false, true].map(|stop| within_the_heap(kind.clone(), stop)))
}

fn stopping() -> ScanOptions {
    within_the_heap(ScanOptions::precise([]), true)
}

fn objects(roots: &[Root]) -> BTreeSet<usize> {
    roots.iter().map(|root| root.value() - HEAP.start - 1).collect()
}

fn rest_of(scan: &Scan<'_>, revisit: Revisit) -> BTreeMap<StackId, BTreeSet<usize>> {
    let mut seen = BTreeMap::new();
    scan.visit(|stack, roots| {
        assert_eq!(seen.insert(stack.id, objects(roots)), None, "{stack:?} came twice");
        revisit
    });
    seen
}

/// The objects of all the stacks that one scan visits.
fn scanned(collector: &Collector, options: &ScanOptions, revisit: Revisit) -> Vec<usize> {
    let seen = blocking(|| rest_of(&collector.scan(options).unwrap(), revisit));
    Vec::from_iter(BTreeSet::from_iter(seen.into_values().flatten()))
}

#[test]
fn roots_are_found_on_parked_nested_blocked_and_running_stacks() {
    for options in each_kind() {
        let cache = cache();
        let (collector, _parked) = (Collector::new(cache.registry()), holder(&cache, 0));
        let (arrived, done) = (Barrier::new(3), AtomicBool::new(false));
        thread::scope(|scope| {
            let wait = |object, pause: fn()| {
                let wait = || {
                    blocking(|| arrived.wait());
                    while !done.load(SeqCst) {
                        pause();
                    }
                };
                cache.attach(|_| holding(object, wait)).unwrap()
            };
            scope.spawn(move || wait(1, || carrier().safepoint()));
            scope.spawn(move || wait(2, || blocking(thread::yield_now)));
            arrived.wait();
            let seen = Arc::new(Mutex::new(Vec::new()));
            let result = seen.clone();
            let mut nested = Green::new(cache.registry(), move |_| {
                holding(4, || {
                    *result.lock().unwrap() = scanned(&collector, &options, Revisit::IfItRuns)
                });
            });
            cache.attach(|_| holding(3, || assert!(nested.resume()))).unwrap();
            done.store(true, SeqCst);
            assert_eq!(*seen.lock().unwrap(), [0, 1, 2, 3, 4]);
        });
    }
}

#[test]
fn collector_sees_the_stacks_that_ran_since_its_own_last_scan_whatever_others_did() {
    for (cache, options) in
        each_cache().flat_map(|cache| each_kind().map(move |it| (cache.clone(), it)))
    {
        let [collector, other] = [(); 2].map(|()| Collector::new(cache.registry()));
        let mut greens = Vec::from_iter((0..4).map(|object| holder(&cache, object)));
        let scan = |revisit| scanned(&collector, &options, revisit);
        cache.reclaim().unwrap();
        assert_eq!((scan(Revisit::IfItRuns), scan(Revisit::IfItRuns)), (vec![0, 1, 2, 3], vec![]));

        run(&cache, &mut greens[1]);
        cache.reclaim().unwrap();
        run(&cache, &mut greens[2]);
        assert_eq!(scanned(&other, &options, Revisit::IfItRuns), [0, 1, 2, 3]);
        assert_eq!(scan(Revisit::NextTime), [1, 2]);
        cache.reclaim().unwrap();
        assert_eq!((scan(Revisit::IfItRuns), scan(Revisit::IfItRuns)), (vec![1, 2], vec![]));

        let mut all = options.clone();
        (all.all, all.heap[0].start) = (true, HEAP.start + 2);
        assert_eq!(scanned(&collector, &all, Revisit::IfItRuns), [1, 2, 3]);
    }
}

#[test]
fn scan_hides_no_frame_from_the_next_cycle() {
    for cache in each_cache() {
        let (collector, entry) = (Collector::new(cache.registry()), defined(&cache));
        cache.reclaim().unwrap();
        let _green = cache.attach(|_| parked_in(&cache, &entry)).unwrap();
        scanned(&collector, &stopping(), Revisit::IfItRuns);
        entry.retire();
        assert_eq!(freed(&cache), 0);
    }
}

#[test]
fn stack_is_seen_as_it_was_before_it_ran_again() {
    for stop in [false, true] {
        let cache = cache();
        let mut green = Green::new(cache.registry(), |park| {
            (1..HEAP.len() / 8).for_each(|object| _ = holding(object, park))
        });
        run(&cache, &mut green);
        let options = within_the_heap(ScanOptions::precise([]), stop);
        let collector = Collector::new(cache.registry());
        let scan = collector.scan(&options).unwrap();
        scan.resume_carriers();
        run(&cache, &mut green);
        assert_eq!(rest_of(&scan, Revisit::IfItRuns)[&green.id()], [1].into());
        drop(scan);
        assert_eq!(scanned(&collector, &options, Revisit::IfItRuns), [2]);
    }
}

#[test]
fn threads_share_a_scan_and_each_stack_goes_to_one_of_them() {
    const STACKS: usize = 1500;
    let cache = cache();
    let _greens = Vec::from_iter((0..STACKS).map(|object| holder(&cache, object)));
    let scan = Collector::new(cache.registry()).scan(&stopping()).unwrap();
    let both_have_begun = Barrier::new(2);
    let part = || {
        let mut seen = Vec::new();
        scan.visit(|_, roots| {
            if seen.is_empty() && !roots.is_empty() {
                both_have_begun.wait();
            }
            seen.extend(objects(roots));
            Revisit::IfItRuns
        });
        seen
    };
    let mut seen =
        thread::scope(|scope| [scope.spawn(part), scope.spawn(part)].map(|it| it.join().unwrap()))
            .concat();
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..STACKS));
}

#[test]
fn visitor_that_panics_loses_no_stack() {
    let cache = cache();
    let (collector, _greens) =
        (Collector::new(cache.registry()), [0, 1, 2].map(|object| holder(&cache, object)));
    let scan = collector.scan(&stopping()).unwrap();
    let mut lost = BTreeSet::new();
    panic_message(|| {
        scan.visit(|_, roots| {
            lost = objects(roots);
            assert!(lost.is_empty());
            Revisit::IfItRuns
        })
    });
    assert_eq!(rest_of(&scan, Revisit::IfItRuns).into_values().flatten().count(), 2);
    drop(scan);
    assert_eq!(scanned(&collector, &stopping(), Revisit::IfItRuns), Vec::from_iter(lost));
}

#[test]
fn copied_stacks_are_scanned_and_their_roots_changed_after_the_visit() {
    const TASKS: usize = 50;
    let cache = cache();
    // SAFETY: no task lends its locals to another.
    let config = unsafe { SchedulerConfig::default().carriers(2).compact_stacks(2) };
    let scheduler = Scheduler::start(cache.registry(), config).unwrap();
    let channels =
        Arc::new([TASKS, 0, TASKS].map(|room| Channel::<usize>::new(scheduler.handle(), room)));
    for object in 0..TASKS {
        let channels = channels.clone();
        let task = move || {
            let [arrived, gate, results] = &*channels;
            let moved = holding(object, || _ = (arrived.send(0).unwrap(), gate.recv().unwrap()));
            results.send(moved - object).unwrap();
        };
        // SAFETY: it holds nothing that belongs to a thread.
        unsafe { scheduler.handle().spawn(0, task) }.unwrap();
    }
    let [arrived, gate, results] = &*channels;
    (0..TASKS).for_each(|_| _ = arrived.recv().unwrap());
    for options in each_kind() {
        let seen = scanned(&Collector::new(cache.registry()), &options, Revisit::IfItRuns);
        assert_eq!(seen, Vec::from_iter(0..TASKS));
    }

    let (scan, mut all) = (Collector::new(cache.registry()).scan(&stopping()).unwrap(), Vec::new());
    scan.visit(|_, roots| {
        all.extend_from_slice(roots);
        Revisit::IfItRuns
    });
    // SAFETY: the tasks only compare the value.
    elsewhere(move || all.iter().for_each(|root| unsafe { scan.set(root, root.value() + 1000) }));
    for _ in 0..TASKS {
        gate.send(0).unwrap();
        assert_eq!(results.recv().unwrap(), 1000);
    }
}

#[test]
fn roots_are_moved_again_and_again_under_carriers_that_keep_switching() {
    let cache = cache();
    let (moves, done) = (Arc::new(AtomicUsize::new(0)), AtomicBool::new(false));
    // Each stack's reference follows the count, which changes only while the world is stopped.
    let green = || {
        let moves = moves.clone();
        Green::new(cache.registry(), move |park| {
            loop {
                assert_eq!(holding(moves.load(SeqCst), park), moves.load(SeqCst));
            }
        })
    };
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                let mut greens = [(); 5].map(|()| green());
                cache.attach(|_| {
                    (0..)
                        .take_while(|_| !done.load(SeqCst))
                        .for_each(|n| _ = greens[n % 5].resume())
                })
            });
        }
        let (collector, mut states) =
            (Collector::new(cache.registry()), std::collections::HashSet::new());
        while moves.load(SeqCst) < 200 || !states.contains(&StackState::Mounting) {
            let scan = collector.scan(&stopping()).unwrap();
            scan.visit(|stack, roots| {
                states.extend(roots.first().map(|_| stack.state));
                // SAFETY: the stacks only compare the value.
                roots.iter().for_each(|root| unsafe { scan.set(root, root.value() + 1) });
                Revisit::NextTime
            });
            moves.fetch_add(1, SeqCst);
        }
        done.store(true, SeqCst);
    });
}

#[test]
fn carrier_that_reaches_no_safepoint_is_interrupted_and_its_roots_are_conservative() {
    let (cache, arrived, done) = (cache(), AtomicBool::new(false), AtomicBool::new(false));
    let spin = || {
        arrived.store(true, SeqCst);
        while !done.load(SeqCst) {
            std::hint::spin_loop();
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| cache.attach(|_| holding(7, spin)));
        let _release = OnDrop(|| done.store(true, SeqCst));
        while !arrived.load(SeqCst) {
            thread::yield_now();
        }
        let (collector, mut options) = (Collector::new(cache.registry()), stopping());
        options.interrupts = Some(Interrupts::new(Signal::for_interrupts().unwrap()));
        let deadline =
            std::mem::replace(&mut options.deadline, std::time::Duration::from_millis(30));
        assert!(matches!(collector.scan(&options), Err(stackwalk::Error::Unreachable { .. })));

        let mut seen = Vec::new();
        (options.stop, options.deadline) = (false, deadline);
        collector.scan(&options).unwrap().visit(|stack, roots| {
            seen.push((stack.interrupted, objects(roots), roots.iter().any(Root::is_precise)));
            Revisit::IfItRuns
        });
        assert_eq!(seen, [(true, [7].into(), false)]);
    });
}

#[test]
fn misuse_of_a_scan_is_refused() {
    let cache = cache();
    let (collector, green) = (Collector::new(cache.registry()), holder(&cache, 0));
    let unblocked = cache.attach(|_| collector.scan(&stopping()).map(drop)).unwrap();
    assert!(matches!(unblocked, Err(stackwalk::Error::NotBlocked)));

    let first_root = |options: &ScanOptions| {
        let (scan, mut first) = (collector.scan(options).unwrap(), None);
        scan.visit(|_, roots| {
            first = first.or(roots.first().copied());
            Revisit::NextTime
        });
        (scan, first.unwrap())
    };
    for (options, complaint) in each_kind().zip(["stopped", "conservatively", "stopped"]) {
        let (scan, root) = first_root(&options);
        // SAFETY: the value is the same.
        assert!(panic_message(|| unsafe { scan.set(&root, root.value()) }).contains(complaint));
    }
    let (scan, root) = first_root(&stopping());
    assert!(matches!(cache.reclaim(), Err(Error::Registry(stackwalk::Error::NestedWalk))));
    assert!(matches!(cache.attach(|_| ()), Err(Error::Registry(stackwalk::Error::WorldStopped))));
    drop(green);
    // SAFETY: its stack has gone, memory and all.
    unsafe { scan.set(&root, 0) };
}

/// A host whose frame has `local` in two words, the first of which is mapped whole and the second by its lower half.
fn mapped_region(cache: &CodeCache, local: u16) -> (Region, usize) {
    let call = code::up_to_the_call_with(local);
    let mut region = cache.reserve(64, 16).unwrap();
    region.write(0, &[&call, code::LONG_EPILOGUE].concat()).unwrap();
    region
        .stack_map(call.len(), [MapSlot::Word(-8), MapSlot::Half(-16), MapSlot::Half(-12)])
        .unwrap();
    region.stack_map(1, [MapSlot::Word(16)]).unwrap();
    (region, call.len())
}

/// Adds one to each root that the maps of `caches` name, and gives what they were.
fn bump(caches: &[&CodeCache]) -> Vec<usize> {
    let mut options = ScanOptions::precise(caches.iter().map(|cache| cache.stack_maps().unwrap()));
    options.stop = true;
    blocking(|| {
        let (scan, mut values) =
            (Collector::new(caches[0].registry()).scan(&options).unwrap(), Vec::new());
        scan.visit(|_, roots| {
            values.extend(roots.iter().map(Root::value));
            // SAFETY: the code never reads them.
            roots.iter().for_each(|root| unsafe { scan.set(root, root.value() + 1) });
            Revisit::IfItRuns
        });
        values
    })
}

#[test]
fn maps_of_several_caches_give_each_slot_once() {
    let first = cache();
    let second = cache_with(|config| config.registry = Some(first.registry().clone()));
    let [outer, inner] = [(&first, 10), (&second, 20)].map(|(cache, local)| {
        let entry = cache.entry();
        publish(cache, &entry, mapped_region(cache, local).0);
        entry
    });
    let check = || {
        assert_eq!(bump(&[&first, &second]), [HEAP.start + 1, 10, 10, 20, 20]);
        assert_eq!(bump(&[&second]), [HEAP.start + 2, 21, 21]);
    };
    first
        .attach(|_| inside(&outer, || inside(&inner, || assert_eq!(holding(0, check), 2))))
        .unwrap();
}

#[test]
fn map_serves_a_frame_whose_body_has_been_invalidated_freed_and_replaced() {
    with_each_reclaimer(|cache| {
        let (entry, (mut region, site)) = (cache.entry::<LandingHost>(), mapped_region(cache, 10));
        let mut landing = Landing::new(landing());
        landing.site(1, 0).site(site, 0);
        region.land_at(landing).unwrap();
        let start = region.address();
        // SAFETY: it keeps a frame pointer, saves nothing else, and its callee anchors it.
        unsafe { cache.publish(&entry, region) }.unwrap();
        let (callee, landed) = (entry.clone(), Arc::new(AtomicBool::new(false)));
        let seen = landed.clone();
        // SAFETY: the body is a `LandingHost`.
        let mut green = Green::new(cache.registry(), move |park| unsafe {
            with_arguments(park, |_| landed.store(true, SeqCst), |it| callee.call(carrier(), it));
        });
        assert!(!green.resume());
        cache.reclaim().unwrap();

        entry.invalidate().unwrap();
        assert_eq!(freed(cache), 1);
        let other = defined(cache);
        assert_eq!(other.cell().load(), start);
        assert_eq!([bump(&[cache]), bump(&[cache])], [[10, 10], [11, 11]]);
        assert!(green.resume() && seen.load(SeqCst));
    });
}

#[test]
fn bad_map_is_refused_with_its_reason() {
    let cache = cache();
    let (mut region, site) = mapped_region(&cache, 0);
    for (offset, slot, reason) in [
        (0, MapSlot::Word(-8), "no call"),
        (65, MapSlot::Word(-8), "no call"),
        (site, MapSlot::Word(-8), "twice"),
        (2, MapSlot::Word(-4), "multiple"),
        (2, MapSlot::Half(-2), "multiple"),
        (2, MapSlot::Word(8), "return address"),
    ] {
        let error = region.stack_map(offset, [slot]).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
    let conservative = cache_with(|config| config.walker = Walker::Conservative);
    assert!(matches!(conservative.stack_maps(), Err(Error::NotPrecise(_))));
    assert!(matches!(
        crate::support::region(&conservative).stack_map(1, []),
        Err(Error::NotPrecise(_))
    ));
}

#[test]
fn one_walk_serves_a_collection_and_a_cycle() {
    for (cache, options) in
        each_cache().flat_map(|cache| each_kind().map(move |it| (cache.clone(), it)))
    {
        let collector = Collector::new(cache.registry());
        let (held, dead): (Entry<Host>, _) = (defined(&cache), defined(&cache));
        let in_code = cache.attach(|_| parked_in(&cache, &held)).unwrap();
        // The collector has seen that stack and the cache has not. With this one it is the other way round.
        let with_root = holder(&cache, 5);
        blocking(|| {
            let again =
                |id| if id == with_root.id() { Revisit::NextTime } else { Revisit::IfItRuns };
            collector.scan(&options).unwrap().visit(|stack, _| again(stack.id));
        });
        let _retired = (held.retire(), dead.retire());

        let visit = |scan: &Scan<'_>| rest_of(scan, Revisit::IfItRuns);
        let (seen, cycle) = cache.reclaim_during(&collector, &options, visit).unwrap();
        assert_eq!((&seen[&with_root.id()], seen.len()), (&[5].into(), cycle.stacks_walked));
        assert_eq!((held.versions(), dead.versions()), (1, 0));
        assert!(scanned(&collector, &options, Revisit::IfItRuns).is_empty());
        drop(in_code);
        assert_eq!(freed(&cache), 1);
    }
}

#[test]
fn cycle_marks_what_a_collection_leaves_and_the_collector_sees_that_next_time() {
    for reclaimer in [Reclaimer::Concurrent, Reclaimer::StopTheWorld, Reclaimer::Off] {
        let cache = cache_with(|config| config.reclaimer = reclaimer);
        let (collector, entry) = (Collector::new(cache.registry()), defined(&cache));
        let _greens = (cache.attach(|_| parked_in(&cache, &entry)).unwrap(), holder(&cache, 5));
        entry.retire();
        assert_eq!(cache.reclaim_during(&collector, &stopping(), |_| ()).unwrap().1.freed, 0);
        assert_eq!(scanned(&collector, &stopping(), Revisit::IfItRuns), [5]);
    }
}

#[test]
fn conservative_scan_finds_a_narrow_reference_in_either_half_of_a_word() {
    const NARROW: Range<usize> = 0xfeed_0000..0xfeed_0100;
    let cache = cache();
    let mut green = Green::new(cache.registry(), |park| {
        let word = [black_box(NARROW.start + 1) << 32 | black_box(NARROW.start + 2)];
        black_box(&word);
        park();
        black_box(&word);
    });
    run(&cache, &mut green);
    let (mut options, mut found) = (ScanOptions::conservative(), BTreeSet::new());
    options.heap = Vec::from([NARROW.start + 1..NARROW.end, HEAP]);
    Collector::new(cache.registry()).scan(&options).unwrap().visit(|_, roots| {
        found.extend(roots.iter().map(Root::value).filter(|value| NARROW.contains(value)));
        Revisit::IfItRuns
    });
    assert_eq!(found, [NARROW.start + 1, NARROW.start + 2].into());
}

#[test]
fn cycle_inside_a_collection_is_refused_by_every_reclaimer() {
    for reclaimer in [Reclaimer::Concurrent, Reclaimer::StopTheWorld, Reclaimer::Off] {
        let cache = cache_with(|config| config.reclaimer = reclaimer);
        let (collector, options) = (Collector::new(cache.registry()), ScanOptions::conservative());
        let (nested, _) = cache.reclaim_during(&collector, &options, |_| cache.reclaim()).unwrap();
        assert!(matches!(nested, Err(Error::Registry(stackwalk::Error::NestedWalk))));
    }
}

#[test]
fn rewound_scan_gives_the_same_stacks_with_their_roots_as_they_are_now() {
    let cache = cache();
    let (collector, _unseen) = (Collector::new(cache.registry()), holder(&cache, 0));
    scanned(&collector, &stopping(), Revisit::IfItRuns);
    let _parked = [1, 2].map(|object| holder(&cache, object));
    let compact = || {
        let scan = collector.scan(&stopping()).unwrap();
        let marked = rest_of(&scan, Revisit::IfItRuns);
        assert_eq!(marked.values().flatten().sum::<usize>(), 1 + 2 + 3);
        scan.rewind();
        scan.visit(|_, roots| {
            // SAFETY: the holders only report it.
            roots.iter().for_each(|root| unsafe { scan.set(root, root.value() + 10) });
            if objects(roots).contains(&2) { Revisit::NextTime } else { Revisit::IfItRuns }
        });
        assert!(rest_of(&scan, Revisit::IfItRuns).is_empty());
        scan.rewind();
        let moved = rest_of(&scan, Revisit::IfItRuns);
        assert!(moved.keys().eq(marked.keys()));
        assert_eq!(moved.values().flatten().sum::<usize>(), 11 + 12 + 13);
    };
    assert_eq!(cache.attach(|_| holding(3, || blocking(compact))).unwrap(), 13);
    assert_eq!(scanned(&collector, &stopping(), Revisit::IfItRuns), [12]);
}

#[test]
fn collector_may_trace_only_the_fibers_that_it_reaches() {
    for options in each_kind() {
        let cache = cache();
        let (collector, [reached, _unreached]) =
            (Collector::new(cache.registry()), [1, 2].map(|it| holder(&cache, it)));
        let trace = || {
            let (scan, mut seen, mut own) =
                (collector.scan(&options).unwrap(), BTreeSet::new(), None);
            scan.visit_running(|stack, roots| {
                (own, ()) = (Some(stack.id), seen.extend(objects(roots)))
            });
            assert!(!scan.visit_parked(own.unwrap(), |_| unreachable!()));
            assert!(scan.visit_parked(reached.id(), |roots| seen.extend(objects(roots))));
            assert_eq!(Vec::from_iter(seen), [0, 1]);
        };
        cache.attach(|_| holding(0, || blocking(trace))).unwrap();
        assert_eq!(scanned(&collector, &options, Revisit::IfItRuns), [1, 2], "both are still due");
    }
}

#[test]
fn fiber_that_runs_during_a_concurrent_scan_comes_as_it_was_among_the_running() {
    let cache = cache();
    let (collector, mut green) = (Collector::new(cache.registry()), holder(&cache, 1));
    let scan = collector.scan(&within_the_heap(ScanOptions::precise([]), false)).unwrap();
    run(&cache, &mut green);
    assert!(!scan.visit_parked(green.id(), |_| unreachable!()));
    let mut seen = BTreeSet::new();
    scan.visit_running(|_, roots| seen.extend(objects(roots)));
    assert_eq!(Vec::from_iter(seen), [1]);
}
