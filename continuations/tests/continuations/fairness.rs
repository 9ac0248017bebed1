//! Every runnable task gets to run, whatever the others do. A failure here is a test that hangs.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use crate::support::{FOREVER, Runtime, compact, dedicated, eventually, in_every_setting, run};

/// Queues bystanders behind `hog`, then more from outside and from a timer. All must finish.
fn bystanders_finish_beside(hog: fn(&Runtime)) {
    in_every_setting(|runtime| {
        let finished = Arc::new(AtomicU64::new(0));
        let bystander = {
            let finished = Arc::clone(&finished);
            move |runtime: &Runtime| {
                runtime.yield_now();
                runtime.sleep(Duration::from_micros(100)).unwrap();
                finished.fetch_add(1, SeqCst);
            }
        };
        let behind = bystander.clone();
        runtime.go(move |runtime| {
            (0..500).for_each(|_| runtime.go(behind.clone()));
            (0..4).for_each(|_| runtime.go(hog));
        });
        eventually("those behind finish", || finished.load(SeqCst) == 500);
        (0..500).for_each(|_| runtime.go(bystander.clone()));
        eventually("those from outside finish", || finished.load(SeqCst) == 1000);
    });
}

#[test]
fn endless_loop_is_preempted() {
    bystanders_finish_beside(|runtime| {
        loop {
            runtime.poll();
        }
    });
}

#[test]
fn yield_loop_starves_nobody() {
    bystanders_finish_beside(|runtime| {
        loop {
            runtime.yield_now();
        }
    });
}

#[test]
fn ping_pong_pair_starves_nobody() {
    bystanders_finish_beside(|runtime| {
        let channel = runtime.channel(0);
        let partner = Arc::clone(&channel);
        runtime.go(move |_| while partner.recv().is_ok() {});
        while channel.send(1).is_ok() {}
    });
}

#[test]
fn endless_chain_of_spawns_starves_nobody() {
    fn relay(runtime: &Runtime) {
        runtime.go(relay);
    }
    bystanders_finish_beside(relay);
}

#[test]
fn endless_spawner_starves_nobody() {
    bystanders_finish_beside(|runtime| {
        loop {
            runtime.go(|_| {});
            runtime.poll();
        }
    });
}

/// A task queues one more behind itself, and then keeps its carrier and its home for good.
fn task_behind_a_stuck_carrier_runs(others_are_busy: bool, stick: fn(&Runtime)) {
    for config in [dedicated(2), compact(2, 64)] {
        run(config, |runtime| {
            let ran = Arc::new(AtomicBool::new(false));
            let flag = Arc::clone(&ran);
            if others_are_busy {
                runtime.go(|runtime| {
                    loop {
                        runtime.poll();
                    }
                });
            }
            runtime.go(move |runtime| {
                runtime.go(move |_| flag.store(true, SeqCst));
                stick(runtime);
            });
            eventually("the task behind runs", || ran.load(SeqCst));
        });
    }
}

#[test]
fn task_behind_a_blocked_or_spinning_neighbour_moves_to_another_carrier() {
    for others_are_busy in [false, true] {
        task_behind_a_stuck_carrier_runs(others_are_busy, |runtime| _ = runtime.block(FOREVER));
        task_behind_a_stuck_carrier_runs(others_are_busy, |runtime| {
            while !runtime.is_stopped() {
                std::hint::spin_loop();
            }
        });
    }
}

#[test]
fn new_tasks_take_whichever_home_comes_free() {
    run(compact(4, 2), |runtime| {
        let blocked = runtime.channel(1);
        let signal = Arc::clone(&blocked);
        runtime.go(move |runtime| {
            signal.send(0).unwrap();
            _ = runtime.block(FOREVER);
        });
        blocked.recv().unwrap();
        let nap = |index| {
            runtime.ask(move |runtime| {
                runtime.block(Duration::from_micros(200)).unwrap();
                runtime.yield_now();
                index
            })
        };
        let answers: Vec<_> = (0..50).map(nap).collect();
        assert_eq!(answers.iter().map(|answer| answer.recv().unwrap()).sum::<u64>(), 1225);
    });
}

#[test]
fn every_carrier_is_put_to_work() {
    run(compact(8, 8), |runtime| {
        let arrived = Arc::new(AtomicU64::new(0));
        let counter = Arc::clone(&arrived);
        runtime.go(move |runtime| {
            for _ in 0..8 {
                let counter = Arc::clone(&counter);
                runtime.go(move |runtime| {
                    counter.fetch_add(1, SeqCst);
                    _ = runtime.block(FOREVER);
                });
            }
        });
        eventually("eight tasks hold a carrier each", || arrived.load(SeqCst) == 8);
    });
}
