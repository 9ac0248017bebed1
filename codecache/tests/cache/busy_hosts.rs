//! Cycles that are short of cores, and cycles that are lent some.

use crate::support::*;
use codecache::{CodeAddr, CodeCache, Observer, Reclaimer, Slice, Walker};
use stackwalk::{Anchor, POLL_MASK, Pause, PauseKind};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;
use testkit::{WALKERS, anchored};

/// With `FRAMES` each, enough for a walk to call for help while a share of the slots is left.
const STACKS: usize = 1200;
const FRAMES: usize = 130;

fn parked_holding(cache: &CodeCache, address: CodeAddr) -> Green {
    fn hold(count: usize, address: CodeAddr, park: &dyn Fn()) {
        if count == 0 {
            park()
        } else {
            anchored(Anchor::holder(address), || hold(count - 1, address, park))
        }
    }
    let mut green = Green::new(cache.registry(), move |park| hold(FRAMES, address, park));
    assert!(!green.resume());
    green
}

#[test]
fn helpers_lose_no_stack_whether_they_finish_or_leave_early() {
    for (walker, breaks) in WALKERS.into_iter().flat_map(|it| [(it, 3), (it, usize::MAX)]) {
        let cache = cache_with(|config| config.walker = walker);
        let (registry, helped) = (cache.registry().clone(), Arc::new(AtomicUsize::new(0)));
        let count = helped.clone();
        // It waits, as a real one would not, so that the helper is sure to find work.
        let wake: Arc<dyn Fn() + Send + Sync> = Arc::new(move || {
            assert!(!registry.help(|| false), "the walker helped itself");
            assert!(elsewhere(|| registry.help(|| count.fetch_add(1, SeqCst) >= breaks)));
        });
        cache.registry().add_helper(Arc::downgrade(&wake));
        let park = |_| parked_holding(&cache, defined(&cache).cell().load());
        let mut greens = cache.attach(|_| Vec::from_iter((0..STACKS).map(park))).unwrap();

        let cycle = cache.reclaim().unwrap();
        assert_eq!((cycle.stacks_walked, cycle.freed), (STACKS, 0), "{walker:?}");
        assert!(helped.swap(0, SeqCst) > 3);
        assert_eq!(cache.stats().summarised_stacks, STACKS);
        greens.truncate(STACKS / 2);
        assert!(freed(&cache) == STACKS / 2 || walker != Walker::Precise);
        assert_eq!(helped.load(SeqCst), 0, "a short walk called for help");
        assert!(!cache.registry().help(|| false), "the offer outlived its walk");
        drop(greens);
        cache.reclaim().unwrap();
        assert_eq!(cache.stats().freed, STACKS as u64);
    }
}

#[derive(Default)]
struct Pauses(Mutex<Vec<PauseKind>>);

impl Observer for Pauses {
    fn pause(&self, pause: Pause) {
        self.0.lock().unwrap().push(pause.kind);
    }
}

/// Whether a carrier that answers each of some cycles late makes way for any. It stays inside a retired body.
fn late_carrier_makes_way(cache: CodeCache, pauses: &Pauses, cycle: fn(&CodeCache)) -> bool {
    let (entry, is_inside, is_over) =
        (defined(&cache), AtomicBool::new(false), AtomicBool::new(false));
    let answer_late = || {
        is_inside.store(true, SeqCst);
        // SAFETY: it is this carrier's, and is read as JIT code reads it.
        let word = unsafe { AtomicU8::from_ptr(carrier().poll_word().cast_mut()) };
        while !is_over.load(SeqCst) {
            let is_asked = word.load(SeqCst) & POLL_MASK != 0;
            thread::sleep(Duration::from_millis(if is_asked { 20 } else { 1 }));
            is_asked.then(|| carrier().safepoint());
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| cache.attach(|_| inside(&entry, answer_late)));
        while !is_inside.load(SeqCst) {
            thread::yield_now();
        }
        entry.retire();
        (0..5).for_each(|_| cycle(&cache));
        assert_eq!(cache.stats().freed, 0);
        is_over.store(true, SeqCst);
    });
    pauses.0.lock().unwrap().contains(&PauseKind::Courtesy)
}

#[test]
fn late_carrier_makes_way_only_for_a_cycle_that_somebody_waits_for() {
    let awaited: fn(&CodeCache) = |cache| _ = cache.reclaim().unwrap();
    let at_leisure: fn(&CodeCache) =
        |cache| assert_ne!(cache.advance(Duration::MAX).unwrap(), Slice::Unfinished);
    for walker in WALKERS {
        for (reclaimer, is_allowed, cycle, expected) in [
            (Reclaimer::Concurrent, true, awaited, true),
            (Reclaimer::Concurrent, true, at_leisure, false),
            (Reclaimer::Concurrent, false, awaited, false),
            (Reclaimer::StopTheWorld, true, awaited, false),
        ] {
            let pauses = Arc::new(Pauses::default());
            let cache = cache_with(|config| {
                (config.walker, config.reclaimer) = (walker, reclaimer);
                config.make_way_after = config.make_way_after.filter(|_| is_allowed);
                // Or a signal would answer for the carrier before it could make way.
                config.interrupts = None;
                config.observers.push(pauses.clone());
            });
            assert_eq!(late_carrier_makes_way(cache, &pauses, cycle), expected, "{reclaimer:?}");
        }
    }
}
