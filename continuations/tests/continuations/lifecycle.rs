//! Starting, failing and stopping.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use continuations::{
    Channel, Continuation, Error, Failure, Scheduler, SchedulerConfig, StackConfig, Suspender,
    TaskState, WaitError,
};
use stackwalk::{Carrier, CodeAddr, Registry, WalkOptions, Walker, blocking};

use crate::support::{
    Drops, FOREVER, compact, dedicated, eventually, in_every_setting, new_pool, run, stacks,
};

#[test]
fn settings_out_of_range_are_named() {
    let refusal = |config| Scheduler::start(&Registry::new(), config).unwrap_err().to_string();
    assert_eq!(refusal(dedicated(0)), "the number of carriers must be from 1 to 4096, not 0");
    assert_eq!(refusal(compact(1, 1)), "the number of homes must be from 2 to 65536, not 1");
    assert!(refusal(dedicated(1).time_slice(Duration::ZERO)).starts_with("the time slice"));
    assert!(refusal(dedicated(1).stacks(stacks().size(usize::MAX))).starts_with("the stack size"));
}

#[test]
fn start_hook_runs_on_each_carrier_and_its_guard_is_dropped_there() {
    struct Guard(usize, thread::ThreadId, mpsc::Sender<usize>);
    impl Drop for Guard {
        fn drop(&mut self) {
            if self.1 == thread::current().id() && Carrier::current().is_some() {
                self.2.send(self.0).unwrap();
            }
        }
    }

    let (exited, exits) = mpsc::channel();
    let hook = move |index, _| Guard(index, thread::current().id(), exited.clone());
    run(dedicated(3).on_carrier_start(hook), |_| assert!(exits.try_recv().is_err()));
    let mut indices: Vec<usize> = exits.try_iter().collect();
    indices.sort_unstable();
    assert_eq!(indices, [0, 1, 2]);
}

#[test]
fn panic_in_the_start_hook_fails_the_start() {
    let config = dedicated(3).on_carrier_start(|index, _| assert_ne!(index, 1));
    let outcome = Scheduler::start(&Registry::new(), config);
    assert!(matches!(outcome, Err(Error::StartHookPanicked { index: 1, .. })));
}

#[test]
fn panic_in_a_task_or_in_the_failure_hook_is_contained() {
    for config in [dedicated(1), compact(1, 2)] {
        let (report, reports) = mpsc::channel();
        let config = config.on_failure(move |label, failure| {
            let Failure::Panic(payload) = failure else { return };
            report.send((label, *payload.downcast::<u64>().unwrap())).unwrap();
            panic!("the hook fails too");
        });
        run(config, |runtime| {
            for label in 1..=3 {
                let faulty = move |runtime: &crate::support::Runtime| {
                    runtime.yield_now();
                    panic::panic_any(label * 10)
                };
                runtime.try_go(label, faulty).unwrap();
                assert_eq!(reports.recv(), Ok((label, label * 10)));
            }
            assert_eq!(runtime.ask(|_| 42).recv(), Ok(42));
        });
    }
}

#[test]
fn task_that_would_park_inside_a_blocked_region_panics_and_stays_unqueued() {
    in_every_setting(|runtime| {
        let channel = runtime.channel(0);
        let inside = channel.clone();
        let refusals = runtime.ask(move |runtime| {
            let waits: [&dyn Fn(); 4] = [
                &|| _ = inside.recv(),
                &|| _ = inside.send(1),
                &|| _ = runtime.sleep(FOREVER),
                &|| runtime.yield_now(),
            ];
            let blocked = |wait| panic::catch_unwind(AssertUnwindSafe(|| blocking(wait)));
            waits.into_iter().filter(|&wait| blocked(wait).is_err()).count() as u64
        });
        assert_eq!((refusals.recv(), channel.close(0)), (Ok(4), Ok(())));
    });
}

#[test]
fn stop_waits_for_no_loop_sleep_or_channel() {
    in_every_setting(|runtime| {
        let never = runtime.channel(0);
        runtime.go(move |_| _ = never.recv());
        runtime.go(|runtime| _ = runtime.sleep(FOREVER));
        eventually("both park", || {
            runtime
                .count(|state| matches!(state, TaskState::Sleeping | TaskState::Receiving { .. }))
                == 2
        });
        runtime.go(|runtime| {
            runtime.go(|runtime| assert_eq!(runtime.block(FOREVER), Err(WaitError::Stopped)));
            loop {
                runtime.poll();
            }
        });
        eventually("the loop has begun", || runtime.tasks_spawned() == 4);
    });
}

#[test]
fn stop_from_a_task_wakes_native_threads() {
    run(dedicated(1), |runtime| {
        let never = runtime.channel(0);
        thread::scope(|scope| {
            let sleeper = scope.spawn(|| runtime.sleep(FOREVER));
            runtime.go(|runtime| {
                runtime.sleep(Duration::from_millis(10)).unwrap();
                runtime.stop();
            });
            assert_eq!(never.recv(), Err(WaitError::Stopped));
            assert_eq!(sleeper.join().unwrap(), Err(WaitError::Stopped));
        });
        assert!(matches!(runtime.try_go(0, |_| {}), Err(Error::Stopped)));
    });
}

#[test]
fn channel_and_handle_outlive_their_scheduler_harmlessly() {
    let (channel, runtime) = run(compact(1, 2), |runtime| {
        let channel = runtime.channel(0);
        let receiver = Arc::clone(&channel);
        runtime.go(move |_| _ = receiver.recv());
        runtime.await_channel_waiters(1);
        (channel, runtime.clone())
    });
    assert_eq!(channel.send(1), Err(WaitError::Stopped));
    assert_eq!(runtime.count(|_| true), 0);
}

#[test]
fn join_leaves_the_tasks_and_drop_frees_unstarted_ones() {
    let mut scheduler = Scheduler::start(&Registry::new(), dedicated(1)).unwrap();
    let (handle, drops) = (scheduler.handle().clone(), Drops::default());
    let parent = || {
        for token in [(); 5].map(|()| drops.token()) {
            // SAFETY: it never runs.
            unsafe { handle.spawn(7, move || drop(token)) }.unwrap();
        }
        handle.stop();
    };
    // SAFETY: it does not park, and the scheduler is dropped before what it borrows.
    unsafe { handle.spawn(0, parent) }.unwrap();
    assert_eq!(handle.sleep(FOREVER), Err(WaitError::Stopped));
    scheduler.join();
    let mut left = Vec::new();
    handle.for_each_task(|task| left.push((task.label, task.state, task.stack)));
    assert_eq!((left, drops.count()), (vec![(7, TaskState::Runnable, None); 5], 0));
    drop(scheduler);
    assert_eq!(drops.count(), 5);
}

#[test]
fn parked_chains_are_unwound_unless_they_are_discarded() {
    let unwinding = StackConfig::default().unwind_on_drop();
    let settings = [(unwinding, 20), (stacks(), 0), (StackConfig::default(), 20)];
    for (stacks, expected) in settings {
        for config in [dedicated(2), compact(2, 2)] {
            let drops = Drops::default();
            run(config.stacks(stacks), |runtime| {
                let pool = new_pool(&runtime.registry, stacks);
                for _ in 0..10 {
                    let (pool, never) = (pool.clone(), runtime.channel(0));
                    let (outer, inner) = (drops.token(), drops.token());
                    runtime.go(move |_| {
                        let _outer = outer;
                        let body = move |_: &_, ()| drop((inner, never.recv()));
                        let carrier = Carrier::current().unwrap();
                        Continuation::new(&pool, body).unwrap().resume(carrier, ());
                    });
                }
                runtime.await_channel_waiters(10);
            });
            assert_eq!(drops.count(), expected, "{stacks:?}");
        }
    }
}

#[test]
fn continuation_whose_unwinding_parks_a_task_that_is_then_dropped_is_unregistered() {
    let unwinding = StackConfig::default().unwind_on_drop();
    let registry = run(dedicated(1).stacks(unwinding), |runtime| {
        let (pool, never) = (new_pool(&runtime.registry, unwinding), runtime.channel(0));
        runtime.go(move |_| {
            let body = move |suspender: &Suspender<(), ()>, ()| {
                panic::catch_unwind(AssertUnwindSafe(|| suspender.suspend(()))).unwrap_err();
                _ = never.recv();
            };
            Continuation::new(&pool, body).unwrap().resume(Carrier::current().unwrap(), ());
        });
        runtime.await_channel_waiters(1);
        runtime.registry.clone()
    });
    let options = WalkOptions::new(CodeAddr(0)..CodeAddr(0), Walker::Conservative);
    registry.walk_all_stack_frames(&options, |stack, _| panic!("{stack:?} is left")).unwrap();
}

#[test]
fn task_may_drop_its_own_scheduler() {
    let scheduler = Scheduler::start(&Registry::new(), SchedulerConfig::default()).unwrap();
    let handle = scheduler.handle().clone();
    let survived = Arc::new(Mutex::new(false));
    let flag = Arc::clone(&survived);
    let body = move || {
        drop(scheduler);
        *flag.lock().unwrap() = true;
    };
    // SAFETY: it does not park.
    unsafe { handle.spawn(0, body) }.unwrap();
    eventually("the task goes on", || *survived.lock().unwrap());
    assert_eq!(Channel::new(&handle, 1).send(1), Err(WaitError::Stopped));
}
