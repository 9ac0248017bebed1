//! Interrupts that land anywhere: in the allocator, in a switch, at a thread's start and its exit.

use std::collections::HashSet;
use std::hint::black_box;
use std::ops::ControlFlow;
use std::sync::Mutex;

use stackwalk::signal::{Interrupter, Sampler};
use stackwalk::{Anchor, Frame, PauseKind, Registry};

use super::frames::{CODE, anchored, holding, interrupting, walk};
use super::*;

/// Emulation is many times slower.
const SLOWDOWN: u32 = if cfg!(any(target_arch = "aarch64", windows)) { 20 } else { 1 };
const INTERRUPTS: u64 = 100_000 / SLOWDOWN as u64;
/// At least this many of the interrupts suspend a carrier for a walk. The rest run a callback.
const SUSPENSIONS: u64 = INTERRUPTS / 4;
/// How many green stacks a carrier nests.
const LEVELS: u64 = 3;

static SUSPENDED: AtomicU64 = AtomicU64::new(0);
static CALLED_BACK: AtomicU64 = AtomicU64::new(0);
static WRONG_BACKTRACES: AtomicU64 = AtomicU64::new(0);
static FINISHED: AtomicBool = AtomicBool::new(false);

fn is_done() -> bool {
    let (suspended, called_back) = (SUSPENDED.load(SeqCst), CALLED_BACK.load(SeqCst));
    FINISHED.load(SeqCst) || suspended >= SUSPENSIONS && suspended + called_back >= INTERRUPTS
}

/// Each stack's marker counts the levels above it, so from any of them they run up to [`LEVELS`].
fn check_backtrace(at: &Interrupt<'_>) {
    let (mut last, mut whole) = (None, true);
    at.walk_frames(&CODE, |frame| {
        let Frame::Marker(levels) = frame else { return ControlFlow::Continue(()) };
        whole &= last.replace(levels).is_none_or(|younger| levels == younger + 1);
        ControlFlow::Continue(())
    });
    WRONG_BACKTRACES.fetch_add((!whole || last.is_some_and(|last| last != LEVELS)).into(), SeqCst);
    CALLED_BACK.fetch_add(1, SeqCst);
}

/// One of the two runtimes under test.
struct Runtime {
    registry: Registry,
    interrupter: Interrupter,
    /// The addresses that some frame holds now. None is held twice.
    held: Mutex<HashSet<usize>>,
    next_address: AtomicUsize,
}

impl Runtime {
    fn new() -> Arc<Runtime> {
        let period = SLOWDOWN * Duration::from_micros(200);
        Arc::new(Runtime {
            registry: testkit::observed(|pause| {
                SUSPENDED.fetch_add((pause.kind == PauseKind::Interrupt).into(), SeqCst);
            }),
            interrupter: Interrupter::start(shared_signal(), period).unwrap(),
            held: Mutex::default(),
            next_address: 0.into(),
        })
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
    fn churn(self: &Arc<Self>, levels: u64, seed: u64, suspend: &dyn Fn()) {
        let (mut random, runtime) = (fastrand::Rng::with_seed(seed), self.clone());
        let mut child = levels.checked_sub(1).map(|levels| {
            Green::new(&self.registry, move |suspend| runtime.churn(levels, seed + 1, suspend))
        });
        let work = || {
            for _ in 0..8 {
                // Usually none, so that many signals meet a switch.
                for _ in 0..random.u32(..400).saturating_sub(300) {
                    black_box(Vec::<u8>::with_capacity(random.usize(1..100_000)));
                }
                child.take_if(|child| child.resume());
                suspend();
                // Leaves the walker a core, and time for several walks with no safepoint between.
                if random.u8(..8) == 0 {
                    thread::sleep(Duration::from_micros(random.u64(..500)));
                }
            }
            while child.as_mut().is_some_and(|child| !child.resume()) {}
        };
        anchored(Anchor::marker(levels), || self.frame(work));
    }

    /// A short-lived carrier that is also sampled and interrupted, and never unregisters.
    fn carrier(self: &Arc<Self>, seed: u64) -> i32 {
        #[cfg(unix)]
        let sampler = Sampler::new(shared_signal(), MILLISECOND).unwrap();
        // SAFETY: the callback uses only `walk_frames` and atomics.
        let registrations = unsafe {
            [
                #[cfg(unix)]
                sampler.register(check_backtrace).unwrap(),
                self.interrupter.register(check_backtrace).unwrap(),
            ]
        };
        std::mem::forget(registrations);
        self.registry.attach(|_| self.churn(LEVELS, seed, &|| ())).unwrap();
        Thread::current().unwrap().id()
    }

    fn start_carriers(self: &Arc<Self>, first_seed: u64) {
        for seed in (first_seed..).step_by(4).take_while(|_| !is_done()) {
            let runtime = self.clone();
            let id = thread::spawn(move || runtime.carrier(seed)).join().unwrap();
            #[cfg(unix)]
            assert_eq!(timers_of(id), 0);
            assert_ne!(id, Thread::current().unwrap().id());
        }
    }

    /// Between walks the walker is a carrier of the other runtime, so each suspends the other too.
    fn keep_walking(&self, other: &Runtime) -> usize {
        let mut options = interrupting(shared_signal());
        options.report_pauses = true;
        let mut checked = 0;
        while !is_done() {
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
    struct Finish;
    impl Drop for Finish {
        fn drop(&mut self) {
            FINISHED.store(true, SeqCst);
        }
    }

    let runtimes = [Runtime::new(), Runtime::new()];
    thread::scope(|scope| {
        for (index, runtime) in runtimes.iter().enumerate() {
            let other = &runtimes[1 - index];
            scope.spawn(move || {
                let _finish = Finish;
                assert!(runtime.keep_walking(other) > 0, "no frame outlived a walk");
            });
            for seed in [index as u64, index as u64 + 2] {
                scope.spawn(move || runtime.start_carriers(seed << 32));
            }
        }
    });
    assert_eq!(WRONG_BACKTRACES.load(SeqCst), 0);
}
