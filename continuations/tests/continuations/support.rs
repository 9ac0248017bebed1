//! What the tests share.

use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use continuations::{
    Channel, Handle, Scheduler, SchedulerConfig, StackConfig, StackPool, TaskState,
};
use stackwalk::{Carrier, Registry};

/// Longer than any test.
pub(crate) const FOREVER: Duration = Duration::MAX;

/// Stacks for tests, none of which lends an address on a green stack.
pub(crate) fn stacks() -> StackConfig {
    // SAFETY: as just said.
    unsafe { StackConfig::default().size(256 << 10).discard_on_drop() }
}

pub(crate) fn new_pool(registry: &Registry, config: StackConfig) -> StackPool {
    // SAFETY: no continuation here borrows a thread-local.
    unsafe { StackPool::new(registry, config) }.unwrap()
}

/// Runs `test` on a carrier of a new registry.
pub(crate) fn with_pool<R>(config: StackConfig, test: impl FnOnce(&StackPool, Carrier) -> R) -> R {
    let registry = Registry::new();
    let pool = new_pool(&registry, config);
    registry.attach(|carrier| test(&pool, carrier)).unwrap()
}

pub(crate) fn dedicated(carriers: usize) -> SchedulerConfig {
    SchedulerConfig::default().carriers(carriers).stacks(stacks())
}

pub(crate) fn compact(carriers: usize, homes: usize) -> SchedulerConfig {
    // SAFETY: no test lends an address on a task's stack.
    unsafe { dedicated(carriers).compact_stacks(homes) }
}

/// Runs `test` with each kind of stack, on one carrier and on more than there are homes.
pub(crate) fn in_every_setting(test: impl Fn(&Runtime)) {
    for config in [dedicated(1), dedicated(3), compact(1, 2), compact(4, 2), compact(2, 64)] {
        println!("{config:?}");
        run(config, &test);
    }
}

/// Runs `test` as the main thread of a new scheduler, which is dropped afterwards.
pub(crate) fn run<R>(config: SchedulerConfig, test: impl FnOnce(&Runtime) -> R) -> R {
    let registry = Registry::new();
    let scheduler = Scheduler::start(&registry, config).unwrap();
    let runtime = Runtime { handle: scheduler.handle().clone(), registry };
    runtime.enter(|| test(&runtime))
}

#[derive(Clone)]
pub(crate) struct Runtime {
    handle: Handle,
    pub(crate) registry: Registry,
}

impl std::ops::Deref for Runtime {
    type Target = Handle;

    fn deref(&self) -> &Handle {
        &self.handle
    }
}

pub(crate) type Chan = Arc<Channel<u64>>;

impl Runtime {
    pub(crate) fn channel(&self, capacity: usize) -> Chan {
        Arc::new(Channel::new(self, capacity))
    }

    pub(crate) fn try_go(
        &self,
        label: u64,
        body: impl FnOnce(&Self) + Send + 'static,
    ) -> continuations::Result<()> {
        let runtime = self.clone();
        // SAFETY: no task of these tests holds anything of a thread's across a park.
        unsafe { self.spawn(label, move || body(&runtime)) }
    }

    pub(crate) fn go(&self, body: impl FnOnce(&Self) + Send + 'static) {
        self.try_go(0, body).unwrap();
    }

    /// Starts a task, whose result can be received from the channel.
    pub(crate) fn ask(&self, body: impl FnOnce(&Self) -> u64 + Send + 'static) -> Chan {
        let answer = self.channel(1);
        let reply = Arc::clone(&answer);
        self.go(move |runtime| reply.send(body(runtime)).unwrap());
        answer
    }

    /// What a VM does in a loop.
    pub(crate) fn poll(&self) {
        let carrier = Carrier::current().unwrap();
        carrier.safepoint();
        if carrier.take_yield_request() {
            self.yield_now();
        }
    }

    pub(crate) fn count(&self, wanted: impl Fn(TaskState) -> bool) -> usize {
        let mut count = 0;
        self.for_each_task(|task| count += usize::from(wanted(task.state)));
        count
    }

    pub(crate) fn await_channel_waiters(&self, count: usize) {
        let waits =
            |state| matches!(state, TaskState::Sending { .. } | TaskState::Receiving { .. });
        eventually("the tasks wait", || self.count(waits) == count);
    }
}

/// Waits for `condition`. The deadline only turns a hang into a message.
pub(crate) fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(120), "never came true: {what}");
        stackwalk::blocking(|| thread::sleep(Duration::from_millis(1)));
    }
}

/// Calls `bottom` inside `depth` frames, and checks on the way back that each is intact.
pub(crate) fn descend<R>(depth: usize, seed: u64, bottom: &mut dyn FnMut() -> R) -> R {
    let mut frame = [seed; 5];
    black_box(&mut frame);
    let result = match depth {
        0 => bottom(),
        _ => descend(depth - 1, seed.rotate_left(7) ^ depth as u64, bottom),
    };
    assert_eq!(*black_box(&frame), [seed; 5], "the frame at depth {depth} changed");
    result
}

/// Counts how many of its tokens have been dropped.
#[derive(Clone, Default)]
pub(crate) struct Drops(Arc<AtomicUsize>);

pub(crate) struct Token(Drops);

impl Drops {
    pub(crate) fn token(&self) -> Token {
        Token(self.clone())
    }

    pub(crate) fn count(&self) -> usize {
        self.0.load(SeqCst)
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        self.0.0.fetch_add(1, SeqCst);
    }
}
