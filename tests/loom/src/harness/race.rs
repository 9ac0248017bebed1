//! The part of a model whose schedules are explored.
//!
//! Setting the scene, attaching, detaching and checking each run under one schedule only. That is
//! what keeps a search at bound 3 to seconds.

use super::{Guest, Model};
use loom::thread::{self, Thread};
use std::cell::Cell;

/// In words. Loom's default leaves no room to format a panic.
const STACK_SIZE: usize = 1 << 14;

type Racer<'a> = Box<dyn FnOnce(&Gates) + 'a>;

/// Up to four threads that start together.
#[must_use = "call `run`"]
pub(crate) struct Race<'a> {
    model: &'a Model,
    racers: Vec<Racer<'a>>,
}

impl Model {
    pub(crate) fn race(&self) -> Race<'_> {
        Race { model: self, racers: Vec::new() }
    }

    /// Runs `other` on a new thread while the caller runs `own`.
    pub(crate) fn beside(&self, other: impl FnOnce(), own: impl FnOnce()) {
        // SAFETY: it is joined below, and a panic ends the process.
        let thread = unsafe { spawn(Box::new(other)) };
        own();
        thread.join().unwrap();
    }
}

impl<'a> Race<'a> {
    /// Adds a carrier that starts at a safepoint, so `script` may run before it is asked for a
    /// handshake, while it owes one, or after it has answered. Then it blocks, with whatever frames it
    /// has, until the race is over.
    pub(crate) fn carrier(self, script: impl FnOnce(&mut Guest<'_>) + 'a) -> Self {
        self.busy_carrier(|guest| {
            guest.safepoint();
            script(guest);
        })
    }

    /// The same without the first safepoint, which makes for far fewer schedules.
    pub(crate) fn busy_carrier(mut self, script: impl FnOnce(&mut Guest<'_>) + 'a) -> Self {
        self.racers.push(Box::new(|gates| {
            self.model.attach(|guest| {
                gates.start();
                script(guest);
                stackwalk::blocking(|| gates.finish());
            });
        }));
        self
    }

    /// Adds a thread that is attached, but idle.
    pub(crate) fn idle_thread(mut self, script: impl FnOnce() + 'a) -> Self {
        let registry = self.model.cache.registry();
        self.racers.push(Box::new(|gates| {
            registry.attach_thread().unwrap();
            gates.start();
            script();
            gates.finish();
            registry.detach_thread();
        }));
        self
    }

    /// Adds a thread that is no carrier.
    pub(crate) fn thread(mut self, script: impl FnOnce() + 'a) -> Self {
        self.racers.push(Box::new(|gates| {
            gates.start();
            script();
            gates.finish();
        }));
        self
    }

    /// Runs the race, and then checks a cycle that nothing disturbs.
    pub(crate) fn run(self) {
        let gates = &Gates { referee: thread::current(), running: Cell::new(self.racers.len()) };
        let at_the_start = |racer: Racer<'a>| {
            // SAFETY: it is joined below, and a panic ends the process.
            let thread = unsafe { spawn(Box::new(move || racer(gates))) };
            thread::park();
            thread
        };
        let threads = Vec::from_iter(self.racers.into_iter().map(at_the_start));
        let release = || threads.iter().for_each(|racer| racer.thread().unpark());

        release();
        loom::explore();
        thread::park();
        release();
        threads.into_iter().for_each(|racer| racer.join().unwrap());

        self.model.note_outcome();
        self.model.assert_only_the_reachable_survive();
    }
}

/// Where racers wait. Neither gate orders one racer's memory before another's script.
struct Gates {
    referee: Thread,
    running: Cell<usize>,
}

impl Gates {
    fn start(&self) {
        self.referee.unpark();
        thread::park();
    }

    fn finish(&self) {
        if self.running.replace(self.running.get() - 1) == 1 {
            loom::stop_exploring();
            self.referee.unpark();
        }
        thread::park();
    }
}

/// # Safety
/// The thread is joined before anything that `work` borrows is dropped.
unsafe fn spawn(work: Box<dyn FnOnce() + '_>) -> thread::JoinHandle<()> {
    // SAFETY: the caller vouches for the lifetime, and loom's threads share one native thread.
    let work = unsafe { std::mem::transmute::<Box<dyn FnOnce()>, Box<dyn FnOnce() + Send>>(work) };
    thread::Builder::new().stack_size(STACK_SIZE).spawn(work).unwrap()
}
