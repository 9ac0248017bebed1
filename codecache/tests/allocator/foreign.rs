//! Memory that somebody else has allocated, and hands over.

use crate::support::*;
use codecache::{Body, CodeAddr, Holder, Observer, Reclaimer, Symbol, Walker};
use std::hint::black_box;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use testkit::Green;

const LEN: usize = 64;

/// Bytes whose address the test's own stack never holds. The cache never touches them, so they need not exist.
#[derive(Clone)]
struct Memory {
    index: usize,
    is_released: Arc<AtomicBool>,
}

impl Memory {
    /// It ends where that of the next index begins.
    fn new(index: usize) -> Self {
        Self { index, is_released: Arc::default() }
    }

    #[inline(always)]
    fn at(&self, offset: usize) -> *const u8 {
        (!black_box(!0x1234_5678_0000_usize) + (self.index * LEN + offset)) as *const u8
    }

    fn release(&self) -> impl FnOnce() + use<> {
        let is_released = self.is_released.clone();
        move || assert!(!is_released.swap(true, SeqCst))
    }

    fn free_later(&self, cache: &CodeCache) {
        elsewhere(|| cache.free_later(self.at(0), LEN, self.release()).unwrap());
    }

    /// Keeps a pointer to `offset` across `wait`.
    #[inline(never)]
    fn holding(&self, offset: usize, wait: &dyn Fn()) {
        let pointer = self.at(offset);
        black_box(&pointer);
        wait();
        black_box(&pointer);
    }

    fn waiter(&self, offset: usize) -> Waiter {
        let this = self.clone();
        Waiter::new(move |wait| this.holding(offset, wait))
    }

    /// A registered stack, which is summarised.
    fn parked(&self, cache: &CodeCache) -> Green {
        let this = self.clone();
        let mut green = Green::new(cache.registry(), move |park| this.holding(9, park));
        assert!(!resume(cache, &mut green));
        green
    }

    fn survives(&self, cache: &CodeCache) -> bool {
        (0..2).for_each(|_| _ = walked(cache));
        !self.is_released.load(SeqCst)
    }
}

fn resume(cache: &CodeCache, green: &mut Green) -> bool {
    elsewhere(|| cache.attach(|_| green.resume()).unwrap())
}

fn walked(cache: &CodeCache) -> usize {
    on_clean_stack(|| cache.reclaim()).unwrap().stacks_walked
}

#[test]
fn pointer_into_a_range_or_just_past_it_keeps_that_range_and_no_other() {
    in_own_process(|| {
        for (offset, kept) in
            [(1, [false, true, false]), (LEN, [false, true, true]), (0, [true, true, false])]
        {
            let (cache, ranges) = (cache(), [1, 2, 3].map(Memory::new));
            let waiter = ranges[1].waiter(offset);
            ranges.iter().for_each(|it| it.free_later(&cache));
            assert_eq!(ranges.each_ref().map(|it| it.survives(&cache)), kept);
            drop(waiter);
            assert!(ranges.iter().all(|it| !it.survives(&cache)));
        }
    });
}

#[test]
fn pointer_on_an_added_fiber_keeps_its_range() {
    in_own_process(|| {
        let (cache, memory) = (cache(), Memory::new(1));
        let held = memory.clone();
        let mut fiber = Fiber::new(Some(&cache), move |park| held.holding(5, park));
        elsewhere(|| fiber.resume());
        memory.free_later(&cache);
        assert!(memory.survives(&cache));
        elsewhere(|| drop(fiber));
        assert!(!memory.survives(&cache));
    });
}

#[test]
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn pointer_that_a_sleeping_thread_has_only_in_a_register_keeps_its_range() {
    in_own_process(|| {
        let (cache, memory, state) =
            (cache(), Memory::new(1), std::sync::atomic::AtomicU32::new(0));
        let complement = elsewhere(|| !memory.at(5).addr());
        thread::scope(|scope| {
            // SAFETY: it only waits on the word, for as long as that is 1.
            let sleeper = scope.spawn(|| unsafe {
                std::arch::asm!(
                    "not r12", "mov dword ptr [rdi], 1",
                    "2:", "mov eax, {futex}", "syscall", "cmp dword ptr [rdi], 1", "je 2b",
                    futex = const libc::SYS_futex, in("rdi") &state, in("rsi") libc::FUTEX_WAIT, in("rdx") 1, in("r10") 0,
                    inout("r12") complement => _, out("rax") _, out("rcx") _, out("r11") _,
                );
            });
            wait_until(|| state.load(SeqCst) == 1);
            memory.free_later(&cache);
            let has_survived = (0..10).all(|_| memory.survives(&cache));
            state.store(0, SeqCst);
            // SAFETY: it only wakes that thread.
            unsafe { libc::syscall(libc::SYS_futex, &state, libc::FUTEX_WAKE, 1) };
            sleeper.join().unwrap();
            assert!(has_survived);
        });
        assert!(!memory.survives(&cache));
    });
}

#[test]
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn range_that_is_one_named_function_wakes_no_sleeper() {
    use std::io::Write;
    use std::os::fd::AsRawFd;
    in_own_process(|| {
        let (cache, (reader, mut writer), (tell, told)) =
            (cache(), std::io::pipe().unwrap(), mpsc::channel());
        // SAFETY: the one descriptor is open.
        let sleeper = thread::spawn(move || unsafe {
            // More pointers than a first round has room for.
            let numbers = vec![0_u64; 5000];
            let pointers: [&u64; 5000] = std::array::from_fn(|index| &numbers[index]);
            std::hint::black_box(&pointers);
            tell.send(libc::gettid()).unwrap();
            libc::poll(
                &mut libc::pollfd { fd: reader.as_raw_fd(), events: libc::POLLIN, revents: 0 },
                1,
                -1,
            )
        });
        let (call, poll) = (
            format!("/proc/self/task/{}/syscall", told.recv().unwrap()),
            format!("{} ", libc::SYS_poll),
        );
        wait_until(|| std::fs::read_to_string(&call).unwrap().starts_with(&poll));
        let memory = Memory::new(1);
        elsewhere(|| {
            // SAFETY: there is no observer to read it.
            let body = unsafe {
                cache.adopt(
                    &[memory.at(0)..memory.at(LEN)],
                    Some(Symbol::new("f")),
                    memory.release(),
                )
            };
            assert!(cache.retire(body.unwrap()));
        });
        assert!(!memory.survives(&cache));
        writer.write_all(b"!").unwrap();
        assert_eq!(sleeper.join().unwrap(), 1);
    });
}

#[test]
fn walks_report_pointers_only_once_the_cache_has_had_a_range() {
    in_own_process(|| {
        let (cache, memory) = (cache(), Memory::new(1));
        let green = memory.parked(&cache);
        let words = || {
            let mut words = 0;
            let count = |stack: &stackwalk::StackInfo, frames: &[_]| {
                words += if stack.id == green.id() { frames.len() } else { 0 };
                std::ops::ControlFlow::Continue(())
            };
            cache.registry().walk_all_stack_frames(&cache.walk_options(), count).unwrap();
            words
        };
        assert_eq!(words(), 0);
        memory.free_later(&cache);
        assert_ne!(words(), 0);
    });
}

#[test]
fn thread_in_foreign_code_on_an_unknown_stack_stops_all_freeing() {
    in_own_process(|| {
        let (cache, owner) = (cache(), cache());
        let function = Function::calling_back(&owner);
        let called = function.clone();
        let _waiter = Waiter::new(move |wait| {
            let wait = std::ptr::from_ref(&wait).expose_provenance();
            // SAFETY: the fiber ends before this frame does.
            Fiber::new(None, move |_| called.inside(unsafe { *(wait as *const &dyn Fn()) }))
                .resume();
        });
        elsewhere(|| {
            cache.free_later(function.address() as _, calling_back().len(), || ()).unwrap()
        });
        let error = on_clean_stack(|| cache.reclaim()).unwrap_err();
        assert!(matches!(error, Error::Registry(stackwalk::Error::UnknownStack { .. })), "{error}");
    });
}

#[test]
fn stack_that_was_summarised_before_its_range_was_known_keeps_it() {
    in_own_process(|| {
        for walker in [Walker::Conservative, Walker::Precise, Walker::Bracketed] {
            for reclaimer in [Reclaimer::Concurrent, Reclaimer::StopTheWorld] {
                let cache = cache_with(|it| (it.walker, it.reclaimer) = (walker, reclaimer));
                // The first is summarised before the cache has any range, and the second afterwards.
                for memory in [1, 3].map(Memory::new) {
                    let mut green = memory.parked(&cache);
                    walked(&cache);
                    memory.free_later(&cache);
                    assert!(memory.survives(&cache), "{walker:?}, {reclaimer:?}");
                    let retained = on_clean_stack(|| cache.retained().unwrap());
                    let is_it = |it: &Holder| matches!(it, Holder::Stack { stack, .. } if stack.id == green.id());
                    assert!(retained.len() == 1 && retained[0].holders.iter().any(is_it));
                    assert!(resume(&cache, &mut green));
                    assert!(!memory.survives(&cache), "{walker:?}, {reclaimer:?}");
                }
            }
        }
    });
}

#[test]
fn cycle_in_a_collectors_scan_also_reads_such_a_stack_again() {
    in_own_process(|| {
        let (cache, memory) = (cache(), Memory::new(1));
        let collector = stackwalk::roots::Collector::new(cache.registry());
        let options = stackwalk::roots::ScanOptions::conservative();
        let collect = || {
            let visit = |scan: &stackwalk::roots::Scan<'_>| {
                scan.visit(|_, _| stackwalk::roots::Revisit::IfItRuns)
            };
            on_clean_stack(|| cache.reclaim_during(&collector, &options, visit).unwrap().1.freed)
        };
        let green = memory.parked(&cache);
        collect();
        memory.free_later(&cache);
        assert_eq!(collect(), 0);
        drop(green);
        assert_eq!(collect(), 1);
    });
}

#[test]
fn parked_stacks_are_not_read_again_however_many_ranges_come_and_go() {
    const STACKS: usize = 100;
    in_own_process(|| {
        let (cache, ranges) = (cache(), Vec::from_iter((1..=STACKS).map(|it| Memory::new(4 * it))));
        let mut greens = Vec::from_iter(ranges.iter().map(|it| it.parked(&cache)));
        Memory::new(1).free_later(&cache);
        assert!(walked(&cache) >= STACKS);
        for held in &ranges {
            let unheld = Memory::new(held.index + 2);
            [held, &unheld].iter().for_each(|it| it.free_later(&cache));
            assert!(walked(&cache) < 10, "only the threads are read");
            assert!(unheld.is_released.load(SeqCst) && !held.is_released.load(SeqCst));
        }
        // A stack that is dropped lets go too, as does one whose slot another has taken.
        greens.truncate(STACKS / 2);
        let _newcomer = Memory::new(1).parked(&cache);
        walked(&cache);
        let released = Vec::from_iter(ranges.iter().map(|it| it.is_released.load(SeqCst)));
        assert_eq!(released, Vec::from_iter((0..STACKS).map(|it| it >= STACKS / 2)));
    });
}

#[test]
fn ranges_that_are_adopted_together_live_and_die_together() {
    in_own_process(|| {
        let (cache, [first, second, third]) = (cache(), [1, 3, 5].map(Memory::new));
        elsewhere(|| {
            let ranges = [&first, &second, &third].map(|it| it.at(0)..it.at(LEN));
            // SAFETY: there is no symbol.
            unsafe { cache.adopt(&ranges, None, first.release()) }.unwrap();
            assert!(matches!(cache.free(second.at(0)), Err(Error::NotAllocated { .. })));
        });
        assert!(first.survives(&cache), "it has not been freed");
        let in_second = second.parked(&cache);
        elsewhere(|| cache.free(first.at(0)).unwrap());
        assert!(first.survives(&cache));
        let in_third = third.waiter(1);
        drop(in_second);
        assert!(first.survives(&cache) && cache.stats().freed == 0);
        drop(in_third);
        assert!(!first.survives(&cache) && cache.stats().freed == 3);
    });
}

#[test]
fn overlap_and_a_second_free_are_refused_and_release_nothing() {
    let (cache, memory, refused) = (cache(), Memory::new(2), Memory::new(0));
    let refusal = |start: *const u8, len| {
        let owned = refused.is_released.clone();
        cache.free_later(start, len, move || owned.store(true, SeqCst)).unwrap_err()
    };
    memory.free_later(&cache);
    let (start, own) = (memory.at(0), cache.code_range().start.0 as *const u8);
    let overlaps = [
        (start, LEN),
        (start.wrapping_sub(1), 2),
        (memory.at(LEN - 1), 9),
        (start.wrapping_sub(9), 999),
    ];
    for (start, len) in
        overlaps.into_iter().chain([(own.wrapping_add(64), 1), (own.wrapping_sub(1), 2)])
    {
        assert!(matches!(refusal(start, len), Error::Overlap { .. }), "{len} bytes at {start:p}");
    }
    for (start, len) in [(start, 0), (std::ptr::null(), 8), (start, usize::MAX)] {
        assert!(
            matches!(refusal(start, len), Error::InvalidRange { .. }),
            "{len} bytes at {start:p}"
        );
    }
    assert!(matches!(cache.free(start), Err(Error::NotAllocated { .. })));
    let twice = [refused.at(0)..refused.at(9), refused.at(8)..refused.at(9)];
    // SAFETY: there is no symbol.
    assert!(matches!(unsafe { cache.adopt(&twice, None, || ()) }, Err(Error::Overlap { .. })));
    assert_eq!((cache.stats().installed, cache.lookup(CodeAddr(refused.at(0).addr()))), (1, None));

    drop(cache);
    assert!(memory.is_released.load(SeqCst), "a cache that is dropped releases what it has");
    assert!(!refused.is_released.load(SeqCst));
    assert_eq!(Arc::strong_count(&refused.is_released), 1 + 9, "nor was any dropped");
}

#[test]
fn range_is_looked_up_observed_and_pinned_as_any_body_is() {
    #[derive(Default)]
    struct Log(Mutex<Vec<(&'static str, usize, Vec<u8>)>>);
    impl Observer for Log {
        fn installed(&self, body: &Body<'_>) {
            self.0.lock().unwrap().push(("installed", body.location.len, body.code.to_vec()));
        }

        fn freeing(&self, bodies: &[Body<'_>]) {
            self.0
                .lock()
                .unwrap()
                .extend(bodies.iter().map(|it| ("freeing", it.location.len, it.code.to_vec())));
        }
    }
    in_own_process(|| {
        let log = Arc::new(Log::default());
        let cache = cache_with(|config| config.observers.push(log.clone()));
        let pin = elsewhere(|| {
            let code = vec![7_u8; 3];
            let (range, start) = (code.as_ptr_range(), CodeAddr(code.as_ptr().addr()));
            // SAFETY: the bytes stay as they are until they are released.
            let body =
                unsafe { cache.adopt(&[range], Some(Symbol::new("seven")), move || drop(code)) }
                    .unwrap();
            let found = [0, 3, 4].map(|it| {
                cache.lookup(CodeAddr(start.0 + it)).map(|it| (it.body, it.start, it.len))
            });
            assert_eq!(found, [Some((body, start, 3)), Some((body, start, 3)), None]);
            assert_eq!(cache.symbol(body).unwrap().name, "seven");
            let pin = cache.pin(body).unwrap();
            assert!(pin.address() == start && cache.retire(body));
            pin
        });
        let unreadable = Memory::new(1);
        unreadable.free_later(&cache);
        assert!(!unreadable.survives(&cache) && cache.stats().freed == 1);
        drop(pin);
        walked(&cache);
        let expected =
            [("installed", 3, 3), ("installed", LEN, 0), ("freeing", LEN, 0), ("freeing", 3, 3)];
        assert_eq!(
            *log.0.lock().unwrap(),
            expected.map(|(what, len, sevens)| (what, len, vec![7; sevens]))
        );
        assert_eq!((cache.stats().used_bytes, cache.stats().freed), (0, 2));
    });
}

#[test]
fn smallest_cache_takes_any_number_of_ranges_and_reclaims_them_unasked() {
    const RANGES: usize = 40_000;
    in_own_process(|| {
        let mut config = Config::default();
        config.capacity = Config::MIN_CAPACITY;
        let (cache, released) = (CodeCache::new(config).unwrap(), Arc::new(AtomicUsize::new(0)));
        elsewhere(|| {
            for index in 0..RANGES {
                let released = released.clone();
                cache
                    .free_later(Memory::new(index).at(0), 1, move || {
                        _ = released.fetch_add(1, SeqCst)
                    })
                    .unwrap();
            }
        });
        assert!(released.load(SeqCst) > RANGES / 4, "{released:?}");
        walked(&cache);
        assert_eq!(released.load(SeqCst), RANGES);
    });
}

#[test]
#[cfg(unix)]
fn each_side_of_a_fork_releases_its_own_copy() {
    in_own_process(|| {
        let (cache, memory) = (cache(), Memory::new(1));
        let waiter = memory.waiter(1);
        memory.free_later(&cache);
        testkit::fork::join(testkit::fork::fork(), || {
            assert!(!memory.survives(&cache), "the waiter is not here")
        });
        assert!(memory.survives(&cache));
        drop(waiter);
        assert!(!memory.survives(&cache));
    });
}
