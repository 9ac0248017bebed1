//! Guards, limits, and giving memory back.

use std::hint::black_box;
use std::ptr;
use std::sync::{Arc, mpsc};
#[cfg(unix)]
use std::{fs, io};

use continuations::{Continuation, Error, Failure, Resumed, SchedulerConfig, WaitError};
use stackwalk::{Carrier, Registry};
use testkit::in_own_process;
#[cfg(unix)]
use testkit::page_size;
#[cfg(windows)]
use testkit::windows::is_resident;

use crate::support::{
    Runtime, compact, dedicated, descend, eventually, in_every_setting, new_pool, run, stacks,
};

#[cfg(unix)]
fn is_readable(address: usize) -> bool {
    // SAFETY: the kernel checks the address, which it reads as a path.
    let outcome =
        unsafe { libc::syscall(libc::SYS_faccessat, libc::AT_FDCWD, address, libc::F_OK) };
    outcome == 0 || io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}

#[cfg(windows)]
fn is_readable(address: usize) -> bool {
    testkit::windows::protection(address).is_some()
}

#[cfg(unix)]
fn is_resident(address: usize) -> bool {
    let (page, mut state) = (ptr::without_provenance_mut(address & !(page_size() - 1)), 0);
    // SAFETY: it writes one byte for one page.
    assert_eq!(unsafe { libc::mincore(page, 1, &raw mut state) }, 0);
    state & 1 != 0
}

/// Goes deep, and gives an address that it used there.
fn dive() -> u64 {
    descend(10_000, 1, &mut || {
        let address = stackwalk::StackAddr::of_caller().0;
        assert!(is_resident(address));
        address as u64
    })
}

#[cfg(unix)]
fn resident_bytes() -> usize {
    let sizes = fs::read_to_string("/proc/self/statm").unwrap();
    sizes.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * page_size()
}

/// Runs `test`, and gives the error with which some task was refused a stack.
fn stack_refusal(config: SchedulerConfig, test: impl FnOnce(&Runtime)) -> String {
    let (report, reports) = mpsc::channel();
    run(config.on_failure(move |_, failure| report.send(failure).unwrap()), |runtime| {
        test(runtime);
        assert_eq!(runtime.channel(0).recv(), Err(WaitError::Stopped));
    });
    let Ok(Failure::NoStack(error)) = reports.try_recv() else { panic!("no stack was refused") };
    error.to_string()
}

/// Has a task start `count` more, which park for good, `depth` frames deep.
fn park_tasks(runtime: &Runtime, count: usize, depth: usize) {
    let never = runtime.channel(0);
    runtime.go(move |runtime| {
        for _ in 0..count {
            let never = Arc::clone(&never);
            runtime.go(move |_| _ = descend(depth, 1, &mut || never.recv()));
        }
    });
}

#[test]
fn every_task_has_a_guard() {
    in_every_setting(|runtime| {
        let answer = runtime.ask(|_| {
            let low = Carrier::current().unwrap().stack_bounds().low.0;
            // Windows commits a stack as it grows.
            let is_usable = cfg!(windows) || is_readable(low);
            u64::from(is_usable && !is_readable(low - 1) && !is_readable(low - (64 << 10)))
        });
        assert_eq!(answer.recv(), Ok(1));
    });
}

#[test]
fn spawning_for_ever_ends_at_the_task_limit() {
    run(compact(1, 2).max_tasks(1000), |runtime| {
        let answer = runtime.ask(|runtime| {
            let error = std::iter::repeat_with(|| runtime.try_go(0, |_| {})).find_map(Result::err);
            assert_eq!(error.unwrap().to_string(), "the limit of 1000 live tasks is reached");
            runtime.tasks_spawned()
        });
        let live = answer.recv().unwrap();
        assert!((1000..=1000 + 2 * 96).contains(&live), "refused at {live} tasks");
        eventually("they finish", || runtime.count(|_| true) == 0);
        assert_eq!(runtime.ask(|_| 1).recv(), Ok(1));
    });
}

#[test]
fn spawning_for_ever_ends_at_the_memory_limit() {
    run(compact(1, 2).memory_limit(1 << 20), |runtime| {
        let answer = runtime.ask(|runtime| {
            let error = std::iter::repeat_with(|| runtime.try_go(0, |_| {})).find_map(Result::err);
            u64::from(matches!(error, Some(Error::MemoryLimit { limit: 0x10_0000, .. })))
        });
        assert_eq!(answer.recv(), Ok(1));
    });
}

#[test]
fn copies_count_against_the_memory_limit() {
    let config = compact(2, 2).memory_limit(1 << 20);
    assert_eq!(
        stack_refusal(config, |runtime| park_tasks(runtime, 200, 200)),
        "the limit of 1048576 bytes for tasks and their parked stacks is reached"
    );
}

#[test]
fn running_out_of_dedicated_stacks_names_the_limit() {
    let config = dedicated(1).stacks(stacks().max_stacks(10));
    assert_eq!(
        stack_refusal(config, |runtime| park_tasks(runtime, 11, 0)),
        "no memory for a stack: the limit of 10 stacks is reached"
    );
}

#[cfg(unix)]
#[test]
#[cfg_attr(feature = "sanitizer", ignore = "needs the address space that the sanitizer takes")]
fn full_address_space_is_an_error_or_fewer_homes() {
    const GIB: usize = 1 << 30;
    let reserve = |len| memmap2::MmapOptions::new().len(len).no_reserve_swap().map_anon().ok();
    in_own_process(|| {
        let huge = stacks().size(GIB);
        let room_for_one = reserve(GIB + GIB / 2);
        let mut reserved = Vec::new();
        for shift in (30..56).rev() {
            reserved.extend(std::iter::from_fn(|| reserve(1 << shift)));
        }
        for config in [dedicated(1), compact(1, 8)] {
            let error = stack_refusal(config.stacks(huge), |runtime| park_tasks(runtime, 1, 0));
            assert!(error.contains("mmap failed") && error.contains("ulimit -v"), "{error}");
        }
        drop(room_for_one);
        run(compact(1, 8).stacks(huge), |runtime| {
            park_tasks(runtime, 20, 0);
            runtime.await_channel_waiters(20);
        });
    });
}

#[cfg(unix)]
#[test]
#[cfg_attr(feature = "sanitizer", ignore = "needs the address space that the sanitizer takes")]
fn homes_leave_room_in_a_limited_address_space() {
    in_own_process(|| {
        let limit = libc::rlimit { rlim_cur: 2 << 30, rlim_max: 2 << 30 };
        // SAFETY: it only reads `limit`.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &raw const limit) }, 0);
        run(compact(1, 1024).stacks(stacks().size(8 << 20)), |runtime| {
            park_tasks(runtime, 2000, 0);
            runtime.await_channel_waiters(2000);
        });
    });
}

#[cfg(unix)]
#[test]
#[cfg_attr(feature = "sanitizer", ignore = "needs the address space that the sanitizer takes")]
fn data_limit_shrinks_the_homes_and_is_named_when_stacks_run_out() {
    in_own_process(|| {
        let limit = libc::rlimit { rlim_cur: 512 << 20, rlim_max: 512 << 20 };
        // SAFETY: it only reads `limit`.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_DATA, &raw const limit) }, 0);
        run(compact(1, 1024).stacks(stacks().size(8 << 20)), |runtime| {
            park_tasks(runtime, 2000, 0);
            runtime.await_channel_waiters(2000);
        });
        let config = dedicated(1).stacks(stacks().size(1 << 30));
        let error = stack_refusal(config, |runtime| park_tasks(runtime, 1, 0));
        assert!(error.contains("ulimit -d") && !error.contains("ulimit -v"), "{error}");
    });
}

/// Runs `test` in a process of its own, whose main thread has exited.
#[cfg(unix)]
fn after_the_main_thread(test: fn()) {
    in_own_process(|| {
        testkit::fork::join(testkit::fork::fork(), || {
            std::thread::spawn(move || {
                let has_exited = || fs::read("/proc/self/maps").unwrap_or_default().is_empty();
                eventually("the main thread exits", has_exited);
                testkit::fork::join(None, test);
            });
            // SAFETY: it ends only this thread, and nothing borrows from its stack.
            unsafe { libc::syscall(libc::SYS_exit, 0) };
        });
    });
}

/// Whether the kernel would put `address` in a core dump, of a mapping that it dumps at all.
#[cfg(unix)]
fn would_be_dumped(address: usize) -> bool {
    let holds = |line: &&str| {
        let mut ends = line.split(['-', ' ']).map_while(|end| usize::from_str_radix(end, 16).ok());
        ends.next().zip(ends.next()).is_some_and(|(start, end)| (start..end).contains(&address))
    };
    let maps = fs::read_to_string("/proc/thread-self/smaps").unwrap();
    let mut mapping = maps.lines().skip_while(|line| !holds(line));
    !mapping.find(|line| line.starts_with("VmFlags:")).unwrap().contains(" dd")
}

#[cfg(unix)]
#[test]
#[cfg_attr(
    feature = "sanitizer",
    ignore = "would search the terabytes that the sanitizer reserves"
)]
fn trimmed_core_dump_keeps_deep_frames_and_not_the_rest_of_their_stack() {
    after_the_main_thread(|| {
        let registry = Registry::new();
        let pool = new_pool(&registry, stacks().size(64 << 20));
        let body = |suspender: &continuations::Suspender<_, _>, ()| {
            descend(10_000, 1, &mut || {
                let bounds = Carrier::current().unwrap().stack_bounds();
                suspender.suspend([bounds.low.0, ptr::from_ref(&bounds).addr(), bounds.high.0 - 1]);
            });
            [0; 3]
        };
        let mut diver = Continuation::new(&pool, body).unwrap();
        let outcome = registry.attach(|carrier| diver.resume(carrier, ())).unwrap();
        let Resumed::Suspended(addresses) = outcome else { panic!("it did not suspend") };
        assert_eq!(addresses.map(would_be_dumped), [true; 3]);
        continuations::trim_core_dump();
        assert_eq!(addresses.map(would_be_dumped), [false, true, true]);
    });
}

#[test]
fn deep_stack_gives_back_its_pages() {
    let deep = stacks().size(16 << 20);
    let registry = Registry::new();
    let pool = new_pool(&registry, deep);
    let mut diver = Continuation::new(&pool, |_, ()| dive()).unwrap();
    let outcome = registry.attach(|carrier| diver.resume(carrier, ())).unwrap();
    assert!(matches!(outcome, Resumed::Returned(address) if !is_resident(address as usize)));

    for config in [dedicated(1), compact(1, 2)] {
        run(config.stacks(deep), |runtime| {
            let address = runtime.ask(|_| dive()).recv().unwrap();
            eventually("its pages go", || !is_resident(address as usize));
        });
    }
}

#[test]
fn parked_task_gives_back_the_pages_of_a_deep_call_and_keeps_its_frames() {
    // On Windows a dedicated stack keeps them until its task ends.
    let configs =
        || [compact(1, 2), dedicated(1)].into_iter().take(if cfg!(windows) { 1 } else { 2 });
    for (config, depth) in configs().map(|it| (it, 3)).chain(configs().map(|it| (it, 3000))) {
        run(config.stacks(stacks().size(16 << 20)), |runtime| {
            let (addresses, gate) = (runtime.channel(0), runtime.channel(0));
            let (to, from) = (Arc::clone(&addresses), Arc::clone(&gate));
            let dive_and_park = move || to.send(dive()).and_then(|()| from.recv()).unwrap();
            let answer =
                runtime.ask(move |_| descend(depth, 1, &mut || dive_and_park() + dive_and_park()));
            for value in [1, 2] {
                let address = addresses.recv().unwrap();
                eventually("its pages go", || !is_resident(address as usize));
                gate.send(value).unwrap();
            }
            assert_eq!(answer.recv(), Ok(3));
        });
    }
}

#[cfg(unix)]
#[test]
#[cfg_attr(feature = "sanitizer", ignore = "would count the page tables of the sanitizer's shadow")]
fn freed_continuations_give_back_their_page_tables() {
    let page_tables = || {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find(|line| line.starts_with("VmPTE:")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
    };
    in_own_process(|| {
        const COUNT: usize = 12_000;
        let registry = Registry::new();
        let pool = new_pool(&registry, stacks().size(4 << 20).max_stacks(COUNT));
        for _ in 0..2 {
            let mut held = Vec::from_iter(
                (0..COUNT).map(|_| Continuation::<(), ()>::new(&pool, |_, ()| ()).unwrap()),
            );
            let peak = page_tables();
            // Every other one first, which makes more holes than a pool allows.
            let mut keeps = false;
            held.retain(|_| {
                keeps = !keeps;
                keeps
            });
            drop(held);
            assert!(page_tables() < peak / 5, "{} of {peak} KiB are left", page_tables());
        }
    });
}

#[cfg(unix)]
#[test]
#[cfg_attr(feature = "sanitizer", ignore = "needs an allocator that reuses memory at once")]
fn memory_comes_back_after_the_tasks_finish() {
    const TASKS: usize = 40_000;
    in_own_process(|| {
        run(compact(2, 16), |runtime| {
            let before = resident_bytes();
            let peaks = [(); 2].map(|()| {
                let gate = runtime.channel(0);
                for _ in 0..TASKS {
                    let gate = Arc::clone(&gate);
                    runtime.go(move |_| _ = descend(4, 1, &mut || gate.recv()));
                }
                runtime.await_channel_waiters(TASKS);
                let peak = resident_bytes() - before;
                (0..TASKS).for_each(|_| gate.send(0).unwrap());
                eventually("most of it is back", || resident_bytes() < before + peak / 2);
                eventually("they finish", || runtime.count(|_| true) == 0);
                peak
            });
            // Memory is taken up to a huge page at a time, for records and for copies.
            assert!(peaks[1] <= peaks[0] + (6 << 20), "{peaks:?}");
        });
    });
}

#[cfg(unix)]
#[test]
#[cfg_attr(feature = "sanitizer", ignore = "needs an allocator that reuses memory at once")]
fn dropped_scheduler_leaves_no_thread_or_stack() {
    let threads = || fs::read_dir("/proc/self/task").unwrap().count();
    in_own_process(|| {
        let before = threads();
        for config in [dedicated(3), compact(3, 2)] {
            let low = run(config, |runtime| {
                park_tasks(runtime, 10, 0);
                runtime.await_channel_waiters(10);
                let low = runtime.ask(|_| Carrier::current().unwrap().stack_bounds().low.0 as u64);
                low.recv().unwrap()
            });
            assert!(!is_readable(low as usize));
            eventually("the threads are gone", || threads() == before);
        }
    });
}

#[test]
#[cfg(target_env = "gnu")] // musl has no `mallinfo2`.
#[cfg(unix)]
#[cfg_attr(feature = "sanitizer", ignore = "needs the C library's own allocator")]
fn discarded_continuations_and_tasks_leave_no_closure_on_the_heap() {
    const COUNT: usize = 200;
    const CAPTURED: [u8; 4096] = [1; _];
    // SAFETY: no preconditions.
    let heap_bytes = || unsafe { libc::mallinfo2() }.uordblks;
    let discard = || {
        run(compact(1, 2), |runtime| {
            let never = runtime.channel(0);
            for _ in 0..COUNT {
                let (captured, never) = (CAPTURED, Arc::clone(&never));
                runtime.go(move |runtime| {
                    let pool = new_pool(&runtime.registry, stacks());
                    let body = move |suspender: &continuations::Suspender<_, _>, ()| {
                        suspender.suspend(black_box(captured)[0]);
                        0
                    };
                    let carrier = Carrier::current().unwrap();
                    let resumed = Continuation::new(&pool, body).unwrap().resume(carrier, ());
                    assert_eq!(resumed, Resumed::Suspended(1));
                    drop(pool);
                    _ = never.recv();
                });
            }
            runtime.await_channel_waiters(COUNT);
        });
    };
    in_own_process(|| {
        discard();
        let before = heap_bytes();
        discard();
        assert!(heap_bytes() < before + COUNT * CAPTURED.len() / 2);
    });
}
