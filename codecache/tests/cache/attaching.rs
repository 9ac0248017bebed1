//! Attaching inside another attach, in an upcall, to another cache, and for a thread's whole life.

use crate::support::*;
use codecache::stackwalk::internal::{DirtyStacks, Running};
use codecache::stackwalk::{self, Registry, blocking};
use codecache::{Carrier, CodeCache, Entry, Error};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc;
use std::thread;

/// Runs a cycle on another thread while this one only repeats `step`.
fn freed_while_repeating(cache: &CodeCache, step: impl Fn()) -> usize {
    thread::scope(|scope| {
        let cycle = scope.spawn(|| freed(cache));
        while !cycle.is_finished() {
            step();
        }
        cycle.join().unwrap()
    })
}

#[test]
fn attach_inside_an_attach_is_the_same_carrier() {
    for cache in each_cache() {
        let entry = defined(&cache);
        let nested = |outer: Carrier| {
            let id = outer.id();
            inside(&entry, || {
                entry.retire();
                assert_eq!(cache.attach(|inner| (inner.id(), freed(&cache))).unwrap(), (id, 0));
                assert!(outer.is_running_in(cache.registry()));
            });
        };
        cache.attach(nested).unwrap();
        assert!(Carrier::current().is_none());
        assert_eq!(freed(&cache), 1);
    }
}

#[test]
fn upcalls_to_any_depth_keep_every_older_frame() {
    fn descend(cache: &CodeCache, entry: &Entry<Host>, depth: usize) {
        define(cache, entry);
        inside(entry, || {
            entry.retire();
            assert_eq!(freed_while_repeating(cache, || carrier().safepoint()), 0);
            blocking(|| {
                if depth > 0 {
                    cache.attach(|_| descend(cache, entry, depth - 1)).unwrap();
                }
                // Blocked again, so the cycle does not wait; and with the frames that it had before.
                assert!(!carrier().is_running_in(cache.registry()));
                freed_while_repeating(cache, thread::yield_now);
                assert!(entry.versions() > 5 - depth);
            });
        });
    }
    for cache in each_cache() {
        let entry = cache.entry();
        cache.attach(|_| descend(&cache, &entry, 5)).unwrap();
        freed(&cache);
        assert_eq!(entry.versions(), 0);
    }
}

#[test]
fn panic_out_of_an_upcall_leaves_the_carrier_blocked_and_then_running() {
    let cache = cache();
    let upcall = || cache.attach(|_| panic!("the upcall's own"));
    let run = |carrier: Carrier| {
        blocking(|| {
            assert!(catch_unwind(AssertUnwindSafe(upcall)).is_err());
            assert!(!carrier.is_running_in(cache.registry()));
        });
        carrier.is_running_in(cache.registry())
    };
    assert!(cache.attach(run).unwrap());
}

#[test]
fn coroutine_can_park_in_an_upcall_and_go_on_on_another_thread() {
    for cache in each_cache() {
        let (outer, inner) = (defined(&cache), defined(&cache));
        let (of_cache, entries) = (cache.clone(), [outer.clone(), inner.clone()]);
        let mut green = Green::new(cache.registry(), move |park| {
            let upcall = || of_cache.attach(|_| inside(&entries[1], park)).unwrap();
            inside(&entries[0], || blocking(upcall));
        });
        assert!(!cache.attach(|_| green.resume()).unwrap());
        outer.retire();
        inner.retire();
        assert_eq!(freed(&cache), 0);
        assert!(elsewhere(|| cache.attach(|_| green.resume()).unwrap()));
        assert_eq!(freed(&cache), 2);
    }
}

#[test]
fn two_caches_call_each_other_and_neither_waits_for_the_other() {
    fn volley(sides: [(&CodeCache, &Entry<Host>); 2], depth: usize) {
        let [(cache, entry), (other, _)] = sides;
        define(cache, entry);
        let call = |carrier: Carrier| {
            inside(entry, || {
                entry.retire();
                assert_eq!((freed(cache), freed_while_repeating(other, thread::yield_now)), (0, 0));
                if depth > 0 {
                    volley([sides[1], sides[0]], depth - 1);
                }
                assert!(carrier.is_running_in(cache.registry()));
            })
        };
        cache.attach(call).unwrap();
    }
    for (first, second) in each_cache().zip(each_cache()) {
        let entries = [first.entry(), second.entry()];
        volley([(&first, &entries[0]), (&second, &entries[1])], 5);
        assert!(Carrier::current().is_none());
        assert_eq!((freed(&first), freed(&second)), (3, 3));
    }
}

#[test]
fn coroutine_cannot_suspend_inside_another_caches_code_but_can_afterwards() {
    let (ours, theirs) = (cache(), cache());
    let of_ours = ours.clone();
    let mut green = Green::new(ours.registry(), move |park| {
        let try_to_park = |_: Carrier| {
            assert_eq!(Running::here().unwrap().coroutine_bounds(), None);
            panic_message(park)
        };
        let refusal = theirs.attach(|_| of_ours.attach(try_to_park).unwrap()).unwrap();
        assert!(refusal.contains("cannot suspend from inside an `attach` to another"), "{refusal}");
        assert_eq!(Running::here().unwrap().coroutine_bounds(), Some(carrier().stack_bounds()));
        park();
    });
    assert_eq!(ours.attach(|_| [green.resume(), green.resume()]).unwrap(), [false, true]);
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "runs itself again, and CI emulates this target")]
fn continuation_that_suspends_inside_another_caches_code_aborts_and_says_why() {
    testkit::aborts("cannot suspend from inside an `attach` to another", || {
        let (ours, theirs) = (cache(), cache());
        // SAFETY: no continuation here borrows a thread-local.
        let pool =
            unsafe { continuations::StackPool::new(ours.registry(), Default::default()) }.unwrap();
        let of_ours = ours.clone();
        let body = move |suspender: &continuations::Suspender<(), ()>, ()| {
            theirs.attach(|_| of_ours.attach(|_| suspender.suspend(())).unwrap()).unwrap()
        };
        let mut continuation = continuations::Continuation::new(&pool, body).unwrap();
        ours.attach(|carrier| continuation.resume(carrier, ())).unwrap();
    });
}

#[test]
fn thread_that_stays_attached_keeps_its_id_and_holds_up_no_cycle() {
    for cache in each_cache() {
        let (registry, entry) = (cache.registry(), defined(&cache));
        let id = || cache.attach(|carrier| carrier.id()).unwrap();
        registry.attach_thread().unwrap();
        registry.attach_thread().unwrap();
        let first = id();
        assert!(Carrier::current().is_none());
        let call = |_| {
            inside(&entry, || {
                entry.retire();
                assert_eq!(freed_while_repeating(&cache, || carrier().safepoint()), 0);
            })
        };
        cache.attach(call).unwrap();
        assert_eq!(freed_while_repeating(&cache, thread::yield_now), 1);

        assert!(registry.detach_thread() && id() == first);
        assert!(cache.attach(|_| registry.detach_thread()).unwrap());
        assert!(id() != first && !registry.detach_thread());
    }
}

#[test]
fn thread_that_exits_while_attached_leaves_every_registry() {
    let caches = [cache(), cache(), cache()];
    let carriers = || caches.each_ref().map(|cache| cache.reclaim().unwrap().stacks_walked);
    elsewhere(|| {
        caches.iter().for_each(|cache| cache.registry().attach_thread().unwrap());
        assert_eq!(carriers(), [1, 1, 1]);
        assert!(caches[1].registry().detach_thread());
        assert_eq!(carriers(), [1, 0, 1]);
    });
    assert_eq!(carriers(), [0, 0, 0]);
}

#[test]
fn thread_that_has_stopped_the_world_is_refused() {
    let cache = cache();
    let meddle = || {
        let attach = |_: &mut _| cache.attach(|_| ());
        let outcome = cache.registry().stop_the_world(&cache.walk_options(), attach).unwrap();
        assert!(matches!(outcome, Err(Error::Registry(stackwalk::Error::WorldStopped))));
    };
    meddle();
    cache.attach(|_| meddle()).unwrap();
}

#[test]
fn pause_observer_is_refused() {
    static REFUSED: AtomicBool = AtomicBool::new(false);
    let (sender, registries) = mpsc::channel::<Registry>();
    let registries = std::sync::Mutex::new(registries);
    let registry = testkit::observed(move |_| {
        let outcome = registries.lock().unwrap().try_recv().unwrap().attach(|_| ());
        REFUSED.store(matches!(outcome, Err(stackwalk::Error::AlreadyAttached)), SeqCst);
    });
    sender.send(registry.clone()).unwrap();
    let cache = cache_with(|config| config.registry = Some(registry));
    let mut options = cache.walk_options();
    options.report_pauses = true;
    let answer = |carrier: Carrier| {
        let _open = elsewhere(|| {
            DirtyStacks::new(cache.registry()).begin(&options, None).unwrap().unwrap()
        });
        carrier.safepoint();
    };
    cache.attach(answer).unwrap();
    assert!(REFUSED.load(SeqCst));
}

#[test]
fn scope_that_is_opened_again_drops_the_anchors_that_a_jump_left() {
    use codecache::stackwalk::internal::{Scope, Spilled};
    use codecache::stackwalk::{Anchor, CodeAddr};
    let (cache, mut scope) = (cache(), std::mem::MaybeUninit::<Scope>::uninit());
    let (scope, skipped) = (scope.as_mut_ptr(), Anchor::marker(7));
    // SAFETY: the scope and the anchor lie in this frame, and the caller runs on the stack whose frames it asks for.
    let frames = unsafe {
        Spilled::during(|at| Scope::enter(scope, cache.registry(), at)).unwrap();
        carrier().anchors().push(&skipped);
        Spilled::during(|at| Scope::enter(scope, cache.registry(), at)).unwrap();
        let frames = carrier().anchors().frames(CodeAddr(0)..CodeAddr(0));
        Scope::leave(scope).unwrap();
        frames
    };
    assert_eq!(frames, []);
}
