//! The host's threads may fork, be cancelled, exit or block, and keep their `errno`.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use continuations::{
    CloseError, Continuation, Error, Scheduler, StackConfig, TaskState, WaitError,
};
use stackwalk::{Registry, blocking};
use testkit::{fork, in_own_process};

use crate::support::{FOREVER, compact, dedicated, eventually, in_every_setting, run, with_pool};

/// Not inlined, since a task may change threads.
#[inline(never)]
fn replace_errno(value: i32) -> i32 {
    // SAFETY: it is this thread's.
    unsafe { libc::__errno_location().replace(value) }
}

/// Runs `test` while another thread calls `work` again and again.
fn beside(work: impl Fn() + Sync, test: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = Stop(&is_over);
        scope.spawn(|| {
            while !is_over.load(SeqCst) {
                work();
            }
        });
        test();
    });
}

/// How often this process's threads with that name have gone to sleep.
fn sleeps_of(name: &str) -> usize {
    let threads = fs::read_dir("/proc/self/task").unwrap();
    let statuses = threads.filter_map(|it| fs::read_to_string(it.ok()?.path().join("status")).ok());
    let sleeps = |status: String| {
        let line = status.lines().find_map(|it| it.strip_prefix("voluntary_ctxt_switches:"));
        line.unwrap().trim().parse::<usize>().unwrap()
    };
    statuses.filter(|status| status.starts_with(&format!("Name:\t{name}\n"))).map(sleeps).sum()
}

#[test]
fn calls_keep_errno_and_are_no_cancellation_points() {
    unsafe extern "C" {
        fn pthread_setcancelstate(state: i32, before: *mut i32) -> i32;
    }
    let use_everything = || {
        with_pool(StackConfig::default(), |pool, carrier| {
            let mut generator = Continuation::new(pool, |it, ()| it.suspend(())).unwrap();
            generator.resume(carrier, ());
        });
        run(compact(2, 2), |runtime| {
            let (values, count) = (runtime.channel(64), 20);
            for values in std::iter::repeat_n(values.clone(), count) {
                runtime
                    .go(move |it| _ = it.sleep(Duration::from_millis(1)).map(|()| values.send(0)));
            }
            (0..count).for_each(|_| _ = values.recv());
            runtime.sleep(Duration::from_millis(1)).unwrap();
        });
    };
    in_own_process(|| {
        let errno = thread::spawn(move || {
            // SAFETY: the request stays pending unless a call is a cancellation point, which is under test.
            unsafe { libc::pthread_cancel(libc::pthread_self()) };
            replace_errno(1234);
            use_everything();
            // SAFETY: it only turns cancellation off.
            unsafe { pthread_setcancelstate(1, &mut 0) };
            replace_errno(0)
        });
        assert_eq!(errno.join().unwrap(), 1234);
    });
}

#[test]
fn each_task_keeps_its_errno() {
    in_every_setting(|runtime| {
        let answers = Vec::from_iter((1..=20).map(|task| {
            runtime.ask(move |runtime| {
                replace_errno(task);
                runtime.yield_now();
                runtime.sleep(Duration::from_millis(1)).unwrap();
                replace_errno(0) as u64
            })
        }));
        assert!(answers.iter().map(|answer| answer.recv().unwrap()).eq(1..=20));
    });
}

#[test]
fn child_can_use_a_pool_whatever_other_threads_were_doing_with_it() {
    with_pool(StackConfig::default(), |pool, carrier| {
        let new = || Continuation::new(pool, |it, ()| it.suspend(())).unwrap();
        let mut inherited = [(); 2].map(|()| new());
        inherited.iter_mut().for_each(|it| _ = it.resume(carrier, ()));
        let mut inherited = Some(inherited);
        let churn = || drop(Vec::from_iter((0..600).map(|_| new())));
        beside(churn, || {
            for _ in 0..40 {
                fork::join(fork::fork(), || {
                    let [mut ends, unwinds] = inherited.take().unwrap();
                    ends.resume(carrier, ());
                    drop(unwinds);
                    new().resume(carrier, ());
                    assert_eq!(pool.stats().leaked, 0);
                });
            }
        });
    });
}

#[test]
fn inherited_scheduler_counts_as_stopped_and_the_child_can_start_another() {
    let mut scheduler = Some(Scheduler::start(&Registry::new(), dedicated(2)).unwrap());
    let handle = scheduler.as_ref().unwrap().handle().clone();
    let channel = std::sync::Arc::new(continuations::Channel::new(&handle, 0));
    let exchange = || {
        let channel_of_task = channel.clone();
        // SAFETY: the task holds nothing of a thread's.
        unsafe { handle.spawn(0, move || channel_of_task.send(1).unwrap()) }.unwrap();
        handle.enter(|| channel.recv()).unwrap();
    };
    beside(exchange, || {
        for _ in 0..20 {
            fork::join(fork::fork(), || {
                assert_eq!(handle.enter(|| channel.recv()), Err(WaitError::Stopped));
                assert_eq!(channel.close(0), Err(CloseError::Closed));
                assert_eq!(handle.sleep(FOREVER), Err(WaitError::Stopped));
                // SAFETY: it never runs.
                assert!(matches!(unsafe { handle.spawn(0, || ()) }, Err(Error::Stopped)));
                handle.for_each_task(|task| panic!("{task:?} came along"));
                drop(scheduler.take());
                assert_eq!(run(dedicated(1), |runtime| runtime.ask(|_| 7).recv()), Ok(7));
            });
        }
    });
}

#[test]
fn clock_dozes_while_every_carrier_is_blocked_and_then_ticks_again() {
    const SLICES: u32 = 400;
    const SLICE: Duration = Duration::from_millis(1);
    in_own_process(|| {
        run(dedicated(2).time_slice(SLICE), |runtime| {
            let waits: [fn(&continuations::Handle); 2] = [
                |handle| handle.block(SLICES * SLICE).unwrap(),
                |_| blocking(|| thread::sleep(SLICES * SLICE)),
            ];
            for wait in waits {
                let ticks = runtime.ask(move |runtime| {
                    let before = sleeps_of("clock");
                    wait(runtime);
                    let ticks = sleeps_of("clock") - before;
                    for _ in 0..20 {
                        runtime.yield_now();
                        while !stackwalk::Carrier::current().unwrap().take_yield_request() {}
                    }
                    ticks as u64
                });
                let ticks = ticks.recv().unwrap();
                assert!(ticks < 40, "{ticks} ticks in {SLICES} slices");
            }
        });
    });
}

#[test]
fn value_wakes_only_the_thread_that_takes_it() {
    const THREADS: usize = 100;
    in_own_process(|| {
        run(dedicated(1), |runtime| {
            let (values, all_are_served) =
                (runtime.channel(0), std::sync::Barrier::new(THREADS + 1));
            let (ids, carriers) = std::sync::mpsc::channel();
            let receive = |carrier: stackwalk::Carrier| {
                ids.send(carrier.id()).unwrap();
                values.recv().unwrap();
            };
            let sleeps = thread::scope(|scope| {
                for _ in 0..THREADS {
                    let receiver = thread::Builder::new().name("receiver".into());
                    let work = || (runtime.registry.attach(receive), all_are_served.wait());
                    receiver.spawn_scoped(scope, work).unwrap();
                }
                for id in carriers.iter().take(THREADS) {
                    let waiting = Some(TaskState::Receiving { tag: 0 });
                    eventually("it waits", || runtime.carrier_wait(id) == waiting);
                }
                let before = sleeps_of("receiver");
                for _ in 0..THREADS {
                    values.send(0).unwrap();
                    thread::sleep(Duration::from_millis(1));
                }
                let sleeps = sleeps_of("receiver") - before;
                all_are_served.wait();
                sleeps
            });
            assert!(sleeps < 8 * THREADS, "{THREADS} threads went back to sleep {sleeps} times");
        });
    });
}
