//! Fibers that the cache was never told of.

use crate::support::*;
use codecache::stackwalk::signal::Signal;
use codecache::stackwalk::{self, Anchor, Anchors, CodeAddr, Frame, Interrupts, blocking};
use codecache::{Carrier, CodeCache, Entry, Error};
use corosensei::stack::{DefaultStack, StackPointer};
use corosensei::{Coroutine, Yielder};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

/// Somebody else's coroutine. Dropping it unwinds it.
struct Fiber(Coroutine<(), (), ()>);

// SAFETY: the tests keep nothing on these stacks that belongs to a thread.
unsafe impl Send for Fiber {}

impl Fiber {
    /// It runs `work` attached, and gives it a function that only switches away.
    fn attached(cache: &CodeCache, work: impl FnOnce(&dyn Fn()) + 'static) -> Self {
        let cache = cache.clone();
        let body = move |yielder: &Yielder<(), ()>, ()| {
            cache.attach(|_| work(&|| yielder.suspend(()))).unwrap()
        };
        Self(Coroutine::new(body))
    }

    fn parked_in(cache: &CodeCache, entry: &Entry<Host>) -> Self {
        let entry = entry.clone();
        let mut fiber =
            Self::attached(cache, move |switch| deep(|| inside(&entry, || blocking(switch))));
        assert!(!fiber.resume());
        fiber
    }

    /// Says whether it has ended.
    fn resume(&mut self) -> bool {
        self.0.resume(()).as_return().is_some()
    }
}

#[test]
fn fiber_that_switches_away_while_blocked_keeps_its_frames_and_may_change_threads() {
    for cache in each_cache() {
        let entry = defined(&cache);
        let mut fiber = Fiber::parked_in(&cache, &entry);
        assert!(Carrier::current().is_none(), "the thread is free of it");
        entry.retire();
        assert_eq!(freed(&cache), 0);
        assert!(elsewhere(|| fiber.resume()));
        assert_eq!(freed(&cache), 1);
    }
}

#[test]
fn parked_fiber_is_walked_once_until_it_runs() {
    let cache = cache();
    let entry = defined(&cache);
    let mut fibers = Vec::from_iter((0..20).map(|_| Fiber::parked_in(&cache, &entry)));
    let walked = || cache.reclaim().unwrap().stacks_walked;
    assert_eq!((walked(), walked()), (20, 0));
    assert!(fibers.iter_mut().all(Fiber::resume));
}

#[test]
fn fiber_that_is_unwound_while_parked_gives_up_what_it_held() {
    for cache in each_cache() {
        let entry = defined(&cache);
        let held = entry.clone();
        let mut fiber = Fiber::attached(&cache, move |switch| {
            held.hold(carrier(), |_| blocking(switch)).unwrap()
        });
        assert!(!fiber.resume());
        entry.retire();
        assert_eq!(freed(&cache), 0);
        drop(fiber);
        assert!(Carrier::current().is_none());
        assert_eq!(freed(&cache), 1);
    }
}

#[test]
fn fibers_run_above_a_blocked_carriers_frames() {
    for cache in each_cache() {
        let (older, younger) = (defined(&cache), defined(&cache));
        let schedule = || {
            let mut fibers = [(); 3].map(|()| Fiber::parked_in(&cache, &younger));
            older.retire();
            younger.retire();
            assert_eq!(freed(&cache), 0);
            let of_cache = cache.clone();
            assert!(Fiber::attached(&cache, move |_| assert_eq!(freed(&of_cache), 0)).resume());
            assert!(fibers.iter_mut().all(Fiber::resume));
        };
        cache.attach(|_| inside(&older, || blocking(schedule))).unwrap();
        freed(&cache);
        assert_eq!((older.versions(), younger.versions()), (0, 0));
    }
}

#[test]
fn fiber_can_switch_away_with_frames_of_two_caches() {
    for (first, second) in each_cache().zip(each_cache()) {
        let entries = [defined(&first), defined(&second)];
        let ([outer, inner], of_second) = (entries.clone(), second.clone());
        let mut fiber = Fiber::attached(&first, move |switch| {
            inside(&outer, || of_second.attach(|_| inside(&inner, || blocking(switch))).unwrap())
        });
        assert!(!fiber.resume());
        entries.iter().for_each(|entry| _ = entry.retire());
        assert_eq!((freed(&first), freed(&second)), (0, 0));
        assert!(elsewhere(|| fiber.resume()));
        assert_eq!((freed(&first), freed(&second)), (1, 1));
    }
}

#[test]
fn carrier_is_the_same_after_a_block_unless_the_thread_has_changed() {
    let cache = cache();
    let mut fiber = Fiber::attached(&cache, |switch| {
        let identity = || (carrier().id(), carrier().poll_word());
        let first = identity();
        blocking(switch);
        assert_eq!(identity(), first);
        blocking(switch);
        assert_ne!(identity().0, first.0);
    });
    assert!(!fiber.resume() && !fiber.resume() && elsewhere(|| fiber.resume()));
}

#[test]
fn frame_far_down_a_fiber_is_found_at_a_safepoint_and_by_an_interrupt() {
    for polls in [true, false] {
        let mut interrupts = Interrupts::new(Signal::for_interrupts().unwrap());
        interrupts.patience = Duration::ZERO;
        let cache = cache_with(|config| config.interrupts = (!polls).then_some(interrupts));
        let (entry, flags) = (defined(&cache), Arc::new([(); 2].map(|()| AtomicBool::new(false))));
        let (called, seen) = (entry.clone(), flags.clone());
        let stay = move || {
            seen[0].store(true, SeqCst);
            while !seen[1].load(SeqCst) {
                polls.then(|| carrier().safepoint());
            }
        };
        let mut fiber = Fiber::attached(&cache, move |_| inside(&called, || deep(stay)));
        let count = thread::scope(|scope| {
            scope.spawn(|| fiber.resume());
            while !flags[0].load(SeqCst) {
                thread::yield_now();
            }
            entry.retire();
            let count = freed(&cache);
            flags[1].store(true, SeqCst);
            count
        });
        assert_eq!((count, freed(&cache)), (0, 1));
    }
}

#[test]
fn another_fiber_is_not_taken_for_more_of_this_one() {
    let cache = cache();
    for outer_is_first in [true, false] {
        let [mut outer, mut inner] = [(); 2].map(|()| DefaultStack::default());
        if !outer_is_first {
            std::mem::swap(&mut outer, &mut inner);
        }
        let look = |carrier: Carrier| {
            let is_running = || carrier.is_running_in(cache.registry());
            (corosensei::on_stack(inner, is_running), is_running())
        };
        assert_eq!(corosensei::on_stack(outer, || cache.attach(look)).unwrap(), (false, true));
    }
}

#[test]
fn running_carrier_that_switched_unannounced_cannot_attach() {
    let cache = cache();
    let on_a_fiber = |_| corosensei::on_stack(DefaultStack::default(), || cache.attach(|_| ()));
    let error = cache.attach(on_a_fiber).unwrap().unwrap_err();
    assert!(matches!(error, Error::Registry(stackwalk::Error::NotOnNativeStack)));
    assert!(error.to_string().contains("without `mount` or `blocking`"), "{error}");
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "runs itself again, and CI emulates this target")]
fn fiber_that_changes_threads_outside_a_block_aborts_and_says_why() {
    testkit::aborts("a fiber switched away inside `attach`, but outside `blocking`", || {
        let mut fiber = Fiber::attached(&cache(), |switch| switch());
        fiber.resume();
        elsewhere(|| fiber.resume());
    });
}

/// A body freed too early is a trap.
#[test]
fn migrating_fibers_survive_constant_redefinition() {
    for cache in each_cache() {
        let (entry, stop) = (defined(&cache), Arc::new(AtomicBool::new(false)));
        let fibers = (0..16).map(|_| {
            let (entry, stop) = (entry.clone(), stop.clone());
            Fiber::attached(&cache, move |switch| {
                while !stop.load(SeqCst) {
                    inside(&entry, || blocking(switch));
                }
            })
        });
        let queue = std::sync::Mutex::new(std::collections::VecDeque::from_iter(fibers));
        let work = |stays_attached: bool| {
            stays_attached.then(|| cache.registry().attach_thread().unwrap());
            while let Some(mut fiber) = { queue.lock().unwrap().pop_front() } {
                if !fiber.resume() {
                    queue.lock().unwrap().push_back(fiber);
                }
                thread::yield_now();
            }
        };
        thread::scope(|scope| {
            (0..3).for_each(|index| _ = scope.spawn(move || work(index == 0)));
            redefine_300_times(&cache, &entry);
            stop.store(true, SeqCst);
        });
        cache.reclaim().unwrap();
        assert_eq!((cache.stats().freed, entry.versions()), (300, 1));
    }
}

#[test]
fn backtrace_is_taken_deep_in_a_fiber() {
    let cache = cache();
    let code = cache.code_range();
    let mut fiber = Fiber::attached(&cache, move |_| {
        let anchors = carrier().anchors();
        deep(|| assert_eq!(frames_inside_a_marker(anchors, code), [Frame::Marker(7)]));
    });
    assert!(fiber.resume());
}

#[inline(never)]
fn frames_inside_a_marker(anchors: Anchors, code: Range<CodeAddr>) -> Vec<Frame> {
    let marker = Anchor::marker(7);
    // SAFETY: they are this stack's anchors, and the marker stays put.
    unsafe {
        anchors.push(&marker);
        let frames = anchors.frames(code);
        anchors.pop(&marker);
        frames
    }
}

/// The lower fiber looks like an upcall of the higher, whose return would hide its frames.
#[cfg(unix)]
#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "runs itself again, and CI emulates this target")]
fn fibers_carved_from_the_threads_stack_abort_before_a_frame_is_lost() {
    const SIZE: usize = 256 << 10;
    struct Carved(StackPointer);
    // SAFETY: each is given `SIZE` bytes of its own, which is far more than it uses.
    unsafe impl corosensei::stack::Stack for Carved {
        fn base(&self) -> StackPointer {
            self.0.saturating_add(SIZE)
        }
        fn limit(&self) -> StackPointer {
            self.0
        }
    }
    testkit::aborts("a fiber lies within another stack", || {
        let mut memory = [0_u128; 2 * SIZE / 16];
        let start = StackPointer::new(memory.as_mut_ptr().expose_provenance()).unwrap();
        let (cache, mut fibers) = (cache(), Vec::new());
        for low in [start.saturating_add(SIZE), start] {
            let cache = cache.clone();
            let body = move |yielder: &Yielder<(), ()>, ()| {
                cache.attach(|_| blocking(|| yielder.suspend(()))).unwrap()
            };
            fibers.push(Coroutine::with_stack(Carved(low), body));
        }
        for turn in [0, 1, 0] {
            fibers[turn].resume(());
        }
    });
}
