//! Interrupts that land anywhere: in the allocator, in a switch, at a thread's start and its exit.

use std::collections::HashSet;
use std::hint::black_box;
use std::sync::Mutex;

use stackwalk::signal::{Interrupter, Sampler};
use stackwalk::{PauseKind, Registry};

use super::green::{CODE, Green, holding, interrupting, walk};
use super::*;

/// Emulation is about ten times slower.
const SUSPENSIONS: u64 = if cfg!(target_arch = "aarch64") { 10_000 } else { 100_000 };

/// One of the two runtimes under test.
struct Runtime {
    registry: Registry,
    interrupter: Interrupter,
    /// The addresses that some frame holds now. None is held twice.
    held: Mutex<HashSet<usize>>,
    next_address: AtomicUsize,
    /// How often a walk has suspended a carrier of either runtime.
    suspensions: Tally,
}

impl Runtime {
    fn new(suspensions: &Tally) -> Arc<Runtime> {
        let tally = suspensions.clone();
        Arc::new(Runtime {
            registry: Registry::with_pause_observer(move |pause| {
                tally.0.fetch_add((pause.kind == PauseKind::Interrupt).into(), SeqCst);
            }),
            interrupter: Interrupter::start(shared_signal(), MILLISECOND).unwrap(),
            held: Mutex::default(),
            next_address: 0.into(),
            suspensions: suspensions.clone(),
        })
    }

    fn is_done(&self) -> bool {
        self.suspensions.get() >= SUSPENSIONS
    }

    fn frame(&self, work: impl FnOnce()) {
        let address = self.next_address.fetch_add(1, SeqCst);
        holding(address, || {
            self.held.lock().unwrap().insert(address);
            work();
            self.held.lock().unwrap().remove(&address);
        })
    }

    /// Allocates, and switches among green stacks nested `levels` deep.
    fn churn(self: &Arc<Self>, levels: u32, seed: u64, suspend: &dyn Fn()) {
        let (mut random, runtime) = (fastrand::Rng::with_seed(seed), self.clone());
        let mut child = levels.checked_sub(1).map(|levels| {
            Green::new(&self.registry, move |suspend| runtime.churn(levels, seed + 1, suspend))
        });
        self.frame(|| {
            for _ in 0..8 {
                // Usually none, so that many signals meet a switch.
                for _ in 0..random.u32(..400).saturating_sub(300) {
                    black_box(Vec::<u8>::with_capacity(random.usize(1..100_000)));
                }
                child.take_if(|child| !child.resume());
                suspend();
                // Leaves the walker a core, and time for several walks with no safepoint between.
                if random.u8(..8) == 0 {
                    thread::sleep(Duration::from_micros(random.u64(..500)));
                }
            }
            while child.as_mut().is_some_and(Green::resume) {}
        });
    }

    /// A short-lived carrier that is also sampled and interrupted, and never unregisters.
    fn carrier(self: &Arc<Self>, seed: u64) -> i32 {
        let sampler = Sampler::new(shared_signal(), MILLISECOND).unwrap();
        let callback =
            |at: &Interrupt<'_>| at.walk_frames(&CODE, |_| std::ops::ControlFlow::Continue(()));
        // SAFETY: `walk_frames` keeps the contract.
        let registrations = unsafe {
            [sampler.register(callback).unwrap(), self.interrupter.register(callback).unwrap()]
        };
        std::mem::forget(registrations);
        self.registry.attach(|_| self.churn(3, seed, &|| ())).unwrap();
        Thread::current().unwrap().id()
    }

    fn start_carriers(self: &Arc<Self>, first_seed: u64) {
        for seed in (first_seed..).step_by(4).take_while(|_| !self.is_done()) {
            let runtime = self.clone();
            let id = thread::spawn(move || runtime.carrier(seed)).join().unwrap();
            assert_eq!(timers_of(id), 0);
        }
    }

    /// Between walks the walker is a carrier of the other runtime, so each suspends the other too.
    fn keep_walking(&self, other: &Runtime) -> usize {
        let mut options = interrupting(shared_signal());
        options.report_pauses = true;
        let mut checked = 0;
        while !self.is_done() {
            let before = self.held.lock().unwrap().clone();
            let seen = walk(&self.registry, &options, checked % 4 == 3).unwrap();
            let after = self.held.lock().unwrap().clone();

            let stacks: HashSet<_> = seen.iter().map(|(stack, _)| stack.id).collect();
            assert_eq!(stacks.len(), seen.len(), "a stack was visited twice: {seen:?}");
            for address in before.intersection(&after) {
                let found = seen.iter().any(|(_, held)| held.contains(address));
                assert!(found, "missed {address}: {seen:?}");
                checked += 1;
            }
            let victim = || other.frame(|| drop(black_box(vec![0u8; 50_000])));
            other.registry.attach(|_| victim()).unwrap();
        }
        checked
    }
}

#[test]
fn interrupts_on_two_registries_never_hang_or_miss_a_frame() {
    /// Lets the other threads end if one fails.
    struct Finish<'a>(&'a Tally);
    impl Drop for Finish<'_> {
        fn drop(&mut self) {
            self.0.0.fetch_add(SUSPENSIONS, SeqCst);
        }
    }

    let suspensions = &Tally::default();
    let runtimes = [Runtime::new(suspensions), Runtime::new(suspensions)];
    thread::scope(|scope| {
        for (index, runtime) in runtimes.iter().enumerate() {
            let other = &runtimes[1 - index];
            scope.spawn(move || {
                let _finish = Finish(suspensions);
                assert!(runtime.keep_walking(other) > 0, "no frame outlived a walk");
            });
            for seed in [index as u64, index as u64 + 2] {
                scope.spawn(move || runtime.start_carriers(seed << 32));
            }
        }
    });
}
