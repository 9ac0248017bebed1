//! What a forked child can do. Each test has a process of its own, since a fork copies the others' locks.

use crate::support::*;
use codecache::stackwalk::signal::Signal;
use codecache::stackwalk::{CodeAddr, Interrupts, WalkOptions};
use codecache::{Body, CodeCache, Config, Error, Observer};
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::Duration;
use testkit::fork::{fork, join};
use testkit::in_own_process;

fn interrupting(config: &mut Config) {
    let signal = Signal::install(libc::SIGURG).unwrap();
    config.interrupts.insert(Interrupts::new(signal)).patience = Duration::ZERO;
}

/// Runs `work` while one thread redefines and reclaims, and another answers only to a signal.
fn amid_churn(cache: &CodeCache, work: impl FnOnce()) {
    let (entry, done) = (cache.entry(), AtomicBool::new(false));
    // Rust's runtime holds a lock of its own while a thread starts or ends.
    let started = std::sync::Barrier::new(3);
    define_constant(cache, &entry, 1);
    thread::scope(|scope| {
        let _done = OnDrop(|| done.store(true, SeqCst));
        scope.spawn(|| {
            started.wait();
            cache.attach(|carrier| {
                while !done.load(SeqCst) {
                    assert_eq!(entry.call(carrier, ()), Some(1));
                    thread::yield_now();
                }
            })
        });
        scope.spawn(|| {
            started.wait();
            while !done.load(SeqCst) {
                define_constant(cache, &entry, 1);
                cache.reclaim().unwrap();
            }
        });
        started.wait();
        work();
    });
}

#[test]
fn new_cache_works_whatever_the_parent_was_doing() {
    in_own_process(|| {
        let inherited = cache_with(interrupting);
        let in_child = || {
            let cache = cache_with(interrupting);
            amid_churn(&cache, || (0..3).for_each(|_| _ = cache.reclaim().unwrap()));
            let entry = cache.entry();
            define_constant(&cache, &entry, 5);
            assert_eq!(constant(&cache, &entry), Some(5));
        };
        amid_churn(&inherited, || {
            for _ in 0..10 {
                join(fork(), in_child);
                inherited.attach(|_| join(fork(), in_child)).unwrap();
                join(inherited.attach(|_| fork()).unwrap(), in_child);
            }
        });
    });
}

#[test]
fn heir_keeps_the_code_and_its_stacks_and_frees_on_its_own() {
    in_own_process(|| {
        for (reclaimer, debuggable) in RECLAIMERS.into_iter().zip([false, true]) {
            let cache = cache_with(|config| {
                (config.reclaimer, config.debuggable) = (reclaimer, debuggable);
            });
            let (running, parked) = (defined(&cache), defined(&cache));
            let work = |_| {
                let (mut green, mut child) = (parked_in(&cache, &parked), None);
                inside(&running, || {
                    child = fork();
                    running.retire();
                    parked.retire();
                    assert_eq!(freed(&cache), 0);
                });
                let mut finish = || {
                    assert_eq!(freed(&cache), 1);
                    assert!(green.resume());
                    assert_eq!(freed(&cache), 1);
                    assert_reused_addresses_run_new_code(&cache);
                };
                join(child, &mut finish);
                finish();
            };
            cache.attach(work).unwrap();
        }
    });
}

#[test]
fn neither_process_changes_the_code_of_the_other() {
    in_own_process(|| {
        for walker in testkit::WALKERS {
            let cache = cache_with(|config| {
                config.walker = walker;
                interrupting(config);
            });
            let (ours, theirs) = (cache.entry(), cache.entry());
            let overwrite = |entry| {
                for _ in 0..3 {
                    define_constant(&cache, entry, 9);
                    cache.reclaim().unwrap();
                }
            };
            amid_churn(&cache, || {
                for _ in 0..10 {
                    define_constant(&cache, &ours, 1);
                    define_constant(&cache, &theirs, 2);
                    let child = fork();
                    overwrite(if child.is_some() { &theirs } else { &ours });
                    let in_child = || assert_eq!(constant(&cache, &theirs), Some(2));
                    join(child, || {
                        join(fork(), in_child);
                        amid_churn(&cache, in_child);
                    });
                    assert_eq!(constant(&cache, &ours), Some(1));
                }
            });
        }
    });
}

fn observed(observer: impl Observer + 'static) -> CodeCache {
    cache_with(|config| config.observers = vec![Arc::new(observer)])
}

/// Calls a function with whether it has heard of a free, and not of an install.
struct Hearing<F>(F);

impl<F: Fn(bool) + Send + Sync> Observer for Hearing<F> {
    fn installed(&self, _: &Body<'_>) {
        self.0(false);
    }

    fn freeing(&self, _: &[Body<'_>]) {
        self.0(true);
    }
}

#[test]
fn heir_cannot_publish_a_region_of_its_parent() {
    in_own_process(|| {
        let cache = cache();
        let (entry, inherited) = (cache.entry(), region(&cache));
        join(fork(), || {
            // SAFETY: the region holds a `Host`.
            assert!(matches!(unsafe { cache.publish(&entry, inherited) }, Err(Error::Forked)));
            define(&cache, &entry);
        });
    });
}

fn assert_not_inherited(cache: &CodeCache, cause: &str) {
    for error in [cache.reserve(8, 16).unwrap_err(), cache.reclaim().unwrap_err()] {
        assert!(matches!(error, Error::NotInherited { .. }), "{error}");
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
#[cfg_attr(
    not(target_arch = "x86_64"),
    ignore = "needs a real kernel, and CI emulates this target"
)]
fn child_learns_which_call_kept_the_code_from_it() {
    in_own_process(|| {
        let cache = cache();
        let entry = cache.entry();
        define_constant(&cache, &entry, 7);
        testkit::seccomp::denying(&[libc::SYS_mremap], || {
            join(fork(), || assert_not_inherited(&cache, "mremap failed"));
        });
        assert_eq!(constant(&cache, &entry), Some(7));
    });
}

/// The child ends the sweep that it was forked in only once the parent has used those pages again.
#[test]
fn child_of_an_observer_leaves_the_parents_code_alone() {
    in_own_process(|| {
        for in_a_free in [false, true] {
            let (forked, (from_parent, to_child)) =
                (Arc::new(Mutex::new(None)), std::io::pipe().unwrap());
            let result = forked.clone();
            let cache = observed(Hearing(move |is_a_free| {
                let mut forked = forked.lock().unwrap();
                if is_a_free == in_a_free && forked.is_none() && forked.insert(fork()).is_none() {
                    std::io::Read::read_exact(&mut &from_parent, &mut [0]).unwrap();
                }
            }));
            let (large, entry) = (cache.entry(), cache.entry());
            let leave_if_child = || {
                if *result.lock().unwrap() == Some(None) {
                    join(None, || assert_not_inherited(&cache, "in an observer"));
                }
            };
            publish(&cache, &large, host_region(&cache, 1 << 20).unwrap());
            leave_if_child();
            large.retire();
            cache.reclaim().unwrap();
            leave_if_child();
            define_constant(&cache, &entry, 7);
            std::io::Write::write_all(&mut &to_child, &[0]).unwrap();
            join(result.lock().unwrap().unwrap(), || ());
            assert_eq!(constant(&cache, &entry), Some(7));
        }
    });
}

#[test]
fn fork_waits_for_an_observer_that_reclaims() {
    static CACHE: OnceLock<CodeCache> = OnceLock::new();
    in_own_process(|| {
        let (told, is_told) = std::sync::mpsc::channel();
        let observer = Hearing(move |_| {
            told.send(()).unwrap();
            thread::sleep(Duration::from_millis(100));
            CACHE.get().unwrap().reclaim().unwrap();
        });
        let cache = CACHE.get_or_init(|| observed(observer));
        let _entry = thread::scope(|scope| {
            let publisher = scope.spawn(|| defined(cache));
            is_told.recv().unwrap();
            join(fork(), || drop(cache.reserve(8, 16).unwrap()));
            publisher.join().unwrap()
        });
    });
}

#[test]
fn each_child_has_the_code_as_it_was_at_its_own_fork() {
    in_own_process(|| {
        let cache = cache();
        let (caller, callees) = (cache.entry::<Constant>(), [(); 6].map(|()| cache.entry()));
        let (region, site) = forwarding(&cache, define_constant(&cache, &callees[0], 0));
        // SAFETY: it calls a `Constant`.
        unsafe { cache.publish(&caller, region) }.unwrap();
        let mut fillers = Vec::new();
        for (value, callee) in (0..).zip(&callees) {
            // Each callee lies further on, so the copy has to grow.
            fillers.push(cache.reserve(300 << 10, 16).unwrap());
            define_constant(&cache, callee, value);
            let point = |callee: &codecache::Entry<Constant>| {
                // SAFETY: it is a `Constant`.
                unsafe { cache.patches().point(site, callee).apply() }.unwrap();
            };
            let check = |value: u16| assert_eq!(constant(&cache, &caller), Some(value.into()));
            point(callee);
            join(fork(), || {
                join(fork(), || check(value));
                check(value);
                point(&callees[0]);
                join(fork(), || check(0));
            });
            check(value);
        }
    });
}

#[test]
fn each_child_has_a_data_word_as_it_was_at_its_own_fork() {
    in_own_process(|| {
        let cache = cache();
        let (entry, mut region) = (cache.entry(), host_region(&cache, 3 << 20).unwrap());
        // The first of a part that is copied as one.
        let at = cache.code_range().start.0 + (2 << 20);
        let word = region.data_word(at - region.address().0).unwrap();
        publish(&cache, &entry, region);
        for value in 1..4 {
            // SAFETY: the code never reads it.
            unsafe { cache.patches().set(word, value).apply() }.unwrap();
            // SAFETY: it lies in a current body.
            join(fork(), || assert_eq!(unsafe { (at as *const u64).read_volatile() }, value));
        }
    });
}

#[test]
fn attached_thread_can_fork_in_a_world_that_it_has_stopped() {
    in_own_process(|| {
        let (first, second) = (cache(), cache());
        let options = WalkOptions::new(CodeAddr(0)..CodeAddr(0), codecache::Walker::Precise);
        let visit = |_: &mut _| join(fork(), || drop(defined(&second)));
        first.attach(|_| first.registry().stop_the_world(&options, visit)).unwrap().unwrap();
    });
}

fn page_faults() -> libc::c_long {
    // SAFETY: all zeros is a `rusage`, which the call only fills in.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        assert_eq!(libc::getrusage(libc::RUSAGE_THREAD, &mut usage), 0);
        usage.ru_minflt
    }
}

#[test]
fn code_that_has_not_changed_is_copied_by_neither_process() {
    in_own_process(|| {
        let (cache, pages) = (cache(), 4000);
        let (entry, mut region) =
            (cache.entry(), host_region(&cache, pages * testkit::page_size()).unwrap());
        region.bytes_mut().unwrap()[64..].fill(1);
        publish(&cache, &entry, region);
        join(fork(), || ());
        let (_changed, before) = (defined(&cache), page_faults());
        join(fork(), || {
            cache.attach(|_| inside(&entry, || ())).unwrap();
            assert!(page_faults() < pages as libc::c_long / 4);
        });
        assert!(page_faults() - before < pages as libc::c_long / 4);
    });
}

#[test]
fn child_has_the_code_where_private_memory_cannot_be_made_executable() {
    in_own_process(|| {
        let cache = cache();
        let entry = cache.entry();
        define_constant(&cache, &entry, 7);
        testkit::seccomp::denying(&[libc::SYS_mprotect], || {
            join(fork(), || {
                assert_eq!(constant(&cache, &entry), Some(7));
                assert_reused_addresses_run_new_code(&cache);
            });
        });
    });
}

#[test]
fn fork_that_an_observer_waits_for_gives_up_and_its_child_still_runs_the_code() {
    in_own_process(|| {
        let ((told, is_told), lock) = (std::sync::mpsc::channel(), Arc::new(Mutex::new(())));
        let shared = lock.clone();
        let observer = Hearing(move |is_a_free: bool| {
            is_a_free.then(|| drop((told.send(()), shared.lock())));
        });
        let cache = observed(observer);
        let entry = cache.entry();
        (6..8).for_each(|value| _ = define_constant(&cache, &entry, value));
        thread::scope(|scope| {
            let _held = lock.lock();
            scope.spawn(|| assert_eq!(freed(&cache), 1));
            is_told.recv().unwrap();
            join(fork(), || {
                assert_eq!(constant(&cache, &entry), Some(7));
                assert_not_inherited(&cache, "did not end");
                assert!(entry.retire().is_some() && cache.stats().installed == 2);
            });
        });
    });
}

#[test]
fn fork_ends_a_walk_that_slices_have_left_open() {
    in_own_process(|| {
        let cache = cache();
        let (held, dead) = (defined(&cache), defined(&cache));
        let _greens = cache.attach(|_| Vec::from_iter((0..500).map(|_| parked_in(&cache, &held))));
        [held, dead].into_iter().for_each(drop);
        assert_eq!(cache.advance(Duration::ZERO).unwrap(), codecache::Slice::Unfinished);
        join(fork(), || assert_eq!(freed(&cache), 1));
        assert_eq!(freed(&cache), 1);
    });
}

#[test]
fn child_can_use_a_registry_that_has_no_cache_whatever_other_threads_were_doing() {
    in_own_process(|| {
        let (registry, done) = (codecache::stackwalk::Registry::new(), AtomicBool::new(false));
        // Each thread runs only one. Under AddressSanitizer, corosensei leaks megabytes with each that has run, and so
        // the kernel would soon refuse to fork.
        let endless = || {
            Green::new(&registry, |park| {
                loop {
                    park()
                }
            })
        };
        let use_it = |green: &mut Green| {
            let options = WalkOptions::new(CodeAddr(0)..CodeAddr(0), codecache::Walker::Precise);
            drop(endless());
            registry.attach(|_| assert!(!green.resume())).unwrap();
            registry.walk_all_stack_frames(&options, |_, _| ControlFlow::Continue(())).unwrap();
        };
        let started = std::sync::Barrier::new(2);
        thread::scope(|scope| {
            let _done = OnDrop(|| done.store(true, SeqCst));
            scope.spawn(|| {
                let mut green = endless();
                started.wait();
                while !done.load(SeqCst) {
                    use_it(&mut green);
                }
            });
            started.wait();
            (0..50).for_each(|_| join(fork(), || use_it(&mut endless())));
        });
    });
}

#[test]
fn cache_that_is_made_while_a_fork_waits_for_a_stopped_world_is_handed_on() {
    in_own_process(|| {
        let (first, second) = (cache(), OnceLock::new());
        let options = WalkOptions::new(CodeAddr(0)..CodeAddr(0), codecache::Walker::Precise);
        let make_second = |_: &mut _| {
            // By now the fork is waiting to wake.
            thread::sleep(Duration::from_millis(50));
            second.get_or_init(cache);
        };
        first
            .attach(|carrier| {
                thread::scope(|scope| {
                    scope.spawn(|| first.registry().stop_the_world(&options, make_second).unwrap());
                    // SAFETY: the word lives as long as the carrier.
                    let word = unsafe { AtomicU8::from_ptr(carrier.poll_word().cast_mut()) };
                    while word.load(SeqCst) & codecache::stackwalk::POLL_MASK == 0 {
                        thread::yield_now();
                    }
                    join(fork(), || {
                        let second = second.get().unwrap();
                        drop(defined(second));
                        assert_eq!(freed(second), 1);
                    });
                })
            })
            .unwrap();
    });
}

/// The fork must not keep its turn, or any cache's cycles, while it waits to wake.
#[test]
#[cfg_attr(
    target_env = "musl",
    ignore = "musl holds a lock of its own while a fork's handlers run"
)]
fn stopped_world_can_fork_and_reclaim_while_a_fork_waits_for_it() {
    in_own_process(|| {
        let (first, second) = (cache(), cache());
        let options = WalkOptions::new(CodeAddr(0)..CodeAddr(0), codecache::Walker::Precise);
        let visit = |_: &mut _| {
            // By now the other fork is waiting.
            thread::sleep(Duration::from_millis(50));
            drop(defined(&second));
            assert_eq!(freed(&second), 1);
            join(fork(), || drop(defined(&second)));
        };
        first
            .attach(|carrier| {
                thread::scope(|scope| {
                    scope.spawn(|| first.registry().stop_the_world(&options, visit).unwrap());
                    // SAFETY: the word lives as long as the carrier.
                    let word = unsafe { AtomicU8::from_ptr(carrier.poll_word().cast_mut()) };
                    while word.load(SeqCst) & codecache::stackwalk::POLL_MASK == 0 {
                        thread::yield_now();
                    }
                    join(fork(), || drop(defined(&first)));
                })
            })
            .unwrap();
    });
}

#[test]
fn child_that_drops_a_cache_which_is_not_its_own_tells_no_observer() {
    static HAS_HEARD: AtomicBool = AtomicBool::new(false);
    in_own_process(|| {
        let observer = Arc::new(Hearing(|is_free| HAS_HEARD.store(is_free, SeqCst)));
        let cache = cache_with(|config| {
            (config.observers, config.inheritable) = (vec![observer as _], false)
        });
        drop(defined(&cache));
        let child = fork();
        drop(cache);
        join(child, || assert!(!HAS_HEARD.load(SeqCst)));
        assert!(HAS_HEARD.load(SeqCst));
    });
}
