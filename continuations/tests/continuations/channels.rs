//! Order, capacity, tags and deadlock.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use continuations::{Channel, CloseError, TaskState, WaitError};

use crate::support::{Chan, dedicated, eventually, in_every_setting, run};

#[test]
fn receivers_are_served_in_order() {
    in_every_setting(|runtime| {
        let channel = runtime.channel(0);
        let receiver = |place| {
            let channel = Arc::clone(&channel);
            let answer = runtime.ask(move |_| channel.recv().unwrap());
            runtime.await_channel_waiters(place);
            answer
        };
        let answers = [1, 2, 3, 4, 5].map(receiver);
        (1..=5).for_each(|value| channel.send(value).unwrap());
        assert_eq!(answers.map(|answer| answer.recv().unwrap()), [1, 2, 3, 4, 5]);
    });
}

#[test]
fn senders_queue_in_order_behind_a_full_buffer() {
    in_every_setting(|runtime| {
        let channel = runtime.channel(2);
        (0..2).for_each(|value| channel.send(value).unwrap());
        for place in 1..=4 {
            let channel = Arc::clone(&channel);
            runtime.go(move |_| channel.send(1 + place as u64).unwrap());
            runtime.await_channel_waiters(place);
        }
        assert_eq!([(); 6].map(|()| channel.recv().unwrap()), [0, 1, 2, 3, 4, 5]);
    });
}

#[test]
fn every_value_arrives_once_and_in_its_senders_order() {
    const EACH: u64 = 1000;
    let produce = |channel: &Chan, sender: u64| {
        (0..EACH).for_each(|index| channel.send(sender * EACH + index).unwrap());
    };
    let consume = |channel: &Chan| {
        let mut latest = [None; 4];
        let values = (0..EACH).map(|_| channel.recv().unwrap());
        values.inspect(|&v| assert!(latest[(v / EACH) as usize].replace(v) < Some(v))).sum::<u64>()
    };
    in_every_setting(|runtime| {
        for capacity in [0, 1, 16] {
            let channel = runtime.channel(capacity);
            let answers = [0, 1, 2].map(|sender| {
                let (input, output) = (Arc::clone(&channel), Arc::clone(&channel));
                runtime.go(move |_| produce(&input, sender));
                runtime.ask(move |_| consume(&output))
            });
            let by_thread = thread::scope(|scope| {
                let consumer = scope.spawn(|| consume(&channel));
                scope.spawn(|| produce(&channel, 3));
                consumer.join().unwrap()
            });
            let by_tasks: u64 = answers.iter().map(|answer| answer.recv().unwrap()).sum();
            assert_eq!(by_thread + by_tasks, (0..4 * EACH).sum());
        }
    });
}

#[test]
fn values_narrower_than_a_word_arrive_intact() {
    run(dedicated(1), |runtime| {
        let channel = Channel::new(runtime, 1);
        channel.send((7_u8, 'é')).unwrap();
        assert_eq!(channel.recv(), Ok((7, 'é')));
    });
}

#[test]
fn stale_tag_cannot_touch_the_next_use() {
    run(dedicated(1), |runtime| {
        let channel = Channel::closed(runtime);
        assert_eq!(channel.send(1), Err(WaitError::Closed));
        channel.open(10, usize::MAX);
        channel.send_tagged(10, 1).unwrap();
        channel.close(10).unwrap();
        assert_eq!(channel.close(10), Err(CloseError::Closed));

        channel.open(11, 1);
        assert_eq!(channel.send_tagged(10, 2), Err(WaitError::Closed));
        channel.send_tagged(11, 3).unwrap();
        assert_eq!(channel.recv_tagged(10), Err(WaitError::Closed));
        assert_eq!(channel.close(10), Err(CloseError::Closed));
        assert_eq!(channel.recv_tagged(11), Ok(3));
    });
}

#[test]
fn channel_with_waiters_cannot_be_closed() {
    run(dedicated(1), |runtime| {
        let channel = runtime.channel(0);
        let [sender, receiver] = [(); 2].map(|()| Arc::clone(&channel));
        runtime.go(move |_| sender.send(1).unwrap());
        runtime.await_channel_waiters(1);
        assert_eq!(channel.close(0), Err(CloseError::HasWaiters));
        channel.recv().unwrap();
        runtime.go(move |_| _ = receiver.recv());
        runtime.await_channel_waiters(1);
        assert_eq!(channel.close(0), Err(CloseError::HasWaiters));
        channel.send(1).unwrap();
        assert_eq!(channel.close(0), Ok(()));
    });
}

#[test]
fn deadlock_is_reported_with_what_each_task_waits_for() {
    in_every_setting(|runtime| {
        let [full, empty] = [70, 80].map(|tag| {
            let channel = Arc::new(Channel::<u64>::closed(runtime));
            channel.open(tag, 0);
            channel
        });
        let rescue = Arc::clone(&full);
        runtime.try_go(1, move |_| full.send_tagged(70, 5).unwrap()).unwrap();
        runtime.try_go(2, move |_| _ = empty.recv_tagged(80)).unwrap();
        let silent = runtime.channel(0);
        assert_eq!(silent.recv(), Err(WaitError::Deadlock));

        let mut tasks = Vec::new();
        runtime.for_each_task(|task| tasks.push((task.label, task.state)));
        tasks.sort_by_key(|&(label, _)| label);
        assert_eq!(
            tasks,
            [(1, TaskState::Sending { tag: 70 }), (2, TaskState::Receiving { tag: 80 })]
        );
        assert_eq!(silent.close(0), Ok(()), "the thread that gave up left the queue");
        assert_eq!(rescue.recv_tagged(70), Ok(5));
    });
}

#[test]
fn deadlock_is_reported_when_the_last_task_ends() {
    in_every_setting(|runtime| {
        runtime.go(|runtime| runtime.sleep(Duration::from_millis(10)).unwrap());
        assert_eq!(runtime.channel(0).send(1), Err(WaitError::Deadlock));
        assert_eq!(runtime.count(|_| true), 0);
    });
}

#[test]
fn timers_and_blocked_tasks_are_no_deadlock() {
    in_every_setting(|runtime| {
        for round in 0..100 {
            let answer = runtime.ask(move |runtime| {
                let pause = Duration::from_micros(round * 3);
                if round % 2 == 0 { runtime.sleep(pause) } else { runtime.block(pause) }.unwrap();
                round
            });
            assert_eq!(answer.recv(), Ok(round));
        }
    });
}

#[test]
fn another_entered_thread_is_no_deadlock_until_it_leaves() {
    run(dedicated(2), |runtime| {
        let channel = runtime.channel(0);
        let entered = std::sync::Barrier::new(2);
        thread::scope(|scope| {
            scope.spawn(|| {
                runtime.enter(|| {
                    entered.wait();
                    runtime.sleep(Duration::from_millis(20)).unwrap();
                    channel.send(1).unwrap();
                    runtime.sleep(Duration::from_millis(20)).unwrap();
                });
            });
            entered.wait();
            assert_eq!(channel.recv(), Ok(1));
            assert_eq!(channel.recv(), Err(WaitError::Deadlock));
        });
    });
}

#[test]
fn task_of_another_scheduler_waits_as_a_thread() {
    run(dedicated(1), |home| {
        run(dedicated(1), |abroad| {
            let channel = home.channel(0);
            let borrowed = Arc::clone(&channel);
            let answer = abroad.ask(move |_| borrowed.recv().unwrap());
            eventually("it runs", || abroad.count(|state| state == TaskState::Running) == 1);
            home.go(move |_| channel.send(9).unwrap());
            assert_eq!(answer.recv(), Ok(9));
        });
    });
}
