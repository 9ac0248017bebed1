//! Tasks compute the right thing, on either kind of stack.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use continuations::{Continuation, Resumed, StackPool};
use stackwalk::Carrier;

use crate::support::{
    Chan, Runtime, compact, dedicated, descend, in_every_setting, new_pool, run, stacks,
};

fn skynet(runtime: &Runtime, out: &Chan, first: u64, size: u64) {
    if size == 1 {
        return out.send(first).unwrap();
    }
    let children = runtime.channel(0);
    for index in 0..10 {
        let out = Arc::clone(&children);
        runtime.go(move |runtime| skynet(runtime, &out, first + index * size / 10, size / 10));
    }
    out.send((0..10).map(|_| children.recv().unwrap()).sum()).unwrap();
}

fn check_skynet(runtime: &Runtime) {
    let out = runtime.channel(0);
    let root = Arc::clone(&out);
    runtime.go(move |runtime| skynet(runtime, &root, 0, 10_000));
    assert_eq!(out.recv(), Ok(49_995_000));
    assert_eq!(runtime.tasks_spawned(), 11_111);
}

#[test]
fn skynet_is_exact() {
    in_every_setting(check_skynet);
}

#[test]
fn carriers_may_far_exceed_the_processors() {
    run(compact(112, 256), check_skynet);
    run(compact(112, 2), check_skynet);
}

#[test]
fn a_tree_of_tasks_is_walked_depth_first() {
    run(
        dedicated(1).time_slice(Duration::from_secs(60)).stacks(stacks().max_stacks(5)),
        check_skynet,
    );
}

/// With two homes nearly every switch is a copy, so a stack pointer that was misread, or a copy of
/// any length that fell short, would show here.
#[test]
fn frames_of_any_depth_survive_constant_copying() {
    in_every_setting(|runtime| {
        let answers: Vec<Chan> = (0..48)
            .map(|seed| {
                runtime.ask(move |runtime| {
                    let mut random = fastrand::Rng::with_seed(seed);
                    let park = &mut || {
                        runtime.yield_now();
                        1
                    };
                    (0..40).map(|_| descend(random.usize(..80), random.u64(..), park)).sum()
                })
            })
            .collect();
        assert!(answers.iter().all(|answer| answer.recv() == Ok(40)));
    });
}

#[test]
fn tasks_yield_ten_thousand_frames_deep_on_shared_homes() {
    run(compact(2, 2).stacks(stacks().size(16 << 20)), |runtime| {
        let deep = |seed| {
            runtime.ask(move |runtime| {
                descend(10_000, seed, &mut || (0..3).for_each(|_| runtime.yield_now()));
                seed
            })
        };
        assert_eq!([1, 2, 3, 4, 5].map(deep).map(|answer| answer.recv().unwrap()), [1, 2, 3, 4, 5]);
    });
}

#[test]
fn large_and_overaligned_closures_arrive_intact() {
    #[repr(align(64))]
    struct Aligned(u64);

    run(compact(1, 2), |runtime| {
        let (large, aligned) = ([3_u64; 400], Aligned(7));
        assert_eq!(runtime.ask(move |_| large.iter().sum()).recv(), Ok(1200));
        let answer = runtime.ask(move |_| {
            let whole = &aligned;
            whole.0
        });
        assert_eq!(answer.recv(), Ok(7));
    });
}

/// Receives at the bottom of `levels` nested continuations, each of which adds one.
fn recv_nested(pool: &StackPool, levels: u64, channel: Chan) -> u64 {
    if levels == 0 {
        return channel.recv().unwrap();
    }
    let inner_pool = pool.clone();
    let body = move |_: &_, ()| 1 + recv_nested(&inner_pool, levels - 1, channel);
    match Continuation::new(pool, body).unwrap().resume(Carrier::current().unwrap(), ()) {
        Resumed::Returned(value) => value,
        Resumed::Suspended(_) => panic!("a park was taken for a suspension"),
    }
}

#[test]
fn parking_inside_nested_continuations_parks_the_chain() {
    in_every_setting(|runtime| {
        let pool = new_pool(&runtime.registry, stacks());
        let gate = runtime.channel(0);
        let nest = |_| {
            let (pool, gate) = (pool.clone(), Arc::clone(&gate));
            runtime.ask(move |_| recv_nested(&pool, 3, gate))
        };
        let answers: Vec<Chan> = (0..20).map(nest).collect();
        runtime.await_channel_waiters(20);
        (0..20).for_each(|_| gate.send(10).unwrap());
        assert!(answers.iter().all(|answer| answer.recv() == Ok(13)));
    });
}

#[test]
fn parking_inside_continuations_of_a_native_thread_blocks_it() {
    run(dedicated(1), |runtime| {
        let pool = new_pool(&runtime.registry, stacks());
        let late = runtime.ask(|runtime| {
            runtime.sleep(Duration::from_millis(5)).unwrap();
            10
        });
        assert_eq!(runtime.registry.attach(|_| recv_nested(&pool, 3, late)).unwrap(), 13);
    });
}

/// The compiler may keep a thread-local's address across a switch. Run this in release with LTO too.
#[test]
fn task_reads_the_right_carrier_after_each_migration() {
    run(compact(3, 8), |runtime| {
        let migrate = |runtime: &Runtime| {
            let carrier = Carrier::current().unwrap();
            let (mut seen, mut moves, mut last) = (HashSet::new(), 0, None);
            while moves < 30 {
                // The system's answer cannot be cached.
                let thread = stackwalk::signal::Thread::current().unwrap().id();
                seen.insert((thread, runtime.carrier_index().unwrap(), carrier.id()));
                moves += u64::from(last.replace(thread).is_some_and(|last| last != thread));
                // It takes this carrier, so another has to take us.
                runtime.go(|runtime| _ = runtime.block(Duration::from_micros(500)));
                runtime.yield_now();
            }
            let threads: HashSet<_> = seen.iter().map(|entry| entry.0).collect();
            let indices: HashSet<_> = seen.iter().map(|entry| entry.1).collect();
            let ids: HashSet<_> = seen.iter().map(|entry| entry.2).collect();
            assert_eq!([threads.len(), indices.len(), ids.len()], [seen.len(); 3], "{seen:?}");
            moves
        };
        assert_eq!(runtime.ask(migrate).recv(), Ok(30));
        assert_eq!(runtime.carrier_index(), None);
    });
}

#[test]
fn sleeps_last_at_least_as_long_as_asked() {
    in_every_setting(|runtime| {
        let sleeper = |index: u64| {
            runtime.ask(move |runtime| {
                let (began, duration) = (Instant::now(), Duration::from_micros(index % 7 * 900));
                runtime.sleep(duration).unwrap();
                u64::from(began.elapsed() >= duration)
            })
        };
        let answers: Vec<Chan> = (0..600).map(sleeper).collect();
        assert!(answers.iter().all(|answer| answer.recv() == Ok(1)));
    });
}
