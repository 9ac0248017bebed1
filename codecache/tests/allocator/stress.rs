//! Threads start, exit and block signals, and fibers switch and migrate, while a small cache is filled again and again.
//! Freed code is filled with traps, so a body that goes too soon ends the process.
//!
//! Each call also checks that its function's memory has not been reused.

use crate::support::*;
use std::collections::VecDeque;
use std::sync::Mutex;

const SLOTS: usize = 4;
const FIBERS: usize = 12;
const CYCLES: u64 = 60;

struct World {
    cache: CodeCache,
    current: [AtomicUsize; SLOTS],
    /// A name for each body, which its memory loses if it is reused.
    next_name: AtomicUsize,
    is_over: AtomicU8,
}

impl World {
    fn compile(&self) -> usize {
        let mut region = self.cache.allocate(100).unwrap();
        region.write(0, &calling_back()).unwrap();
        region.write(64, &self.next_name.fetch_add(1, SeqCst).to_ne_bytes()).unwrap();
        // SAFETY: it is only ever given to `call_back`, at once.
        unsafe { region.finish() }.unwrap()
    }

    /// Runs `work` inside a current function.
    fn call(&self, slot: usize, work: &dyn Fn()) {
        let function = self.current[slot % SLOTS].load(SeqCst);
        let mut hidden = !function;
        // SAFETY: we are inside that body.
        let name = |hidden: usize| unsafe { ((!hidden + 64) as *const usize).read_volatile() };
        call_back(function, &mut || {
            hidden = std::hint::black_box(hidden);
            let before = name(hidden);
            work();
            assert_eq!(name(hidden), before, "the body was reused under its frame");
        });
    }

    fn goes_on(&self) -> bool {
        self.is_over.load(SeqCst) == 0
    }
}

fn nap(micros: u64) {
    thread::sleep(Duration::from_micros(micros));
}

#[test]
fn nothing_is_freed_under_threads_and_fibers_that_come_and_go() {
    in_own_process(|| [0, FIBERS].into_iter().for_each(run));
}

fn run(fibers: usize) {
    let cache = cache_with(|it| it.capacity = 64 << 10);
    let (current, next_name, is_over) = Default::default();
    let world = Arc::new(World { cache, current, next_name, is_over });
    world.current.iter().for_each(|slot| slot.store(world.compile(), SeqCst));
    let fiber = |seed: usize| {
        let shared = world.clone();
        Fiber::new(Some(&world.cache), move |park| {
            shared.call(seed, &|| (0..seed % 40).for_each(|_| shared.call(seed + 1, park)))
        })
    };
    let ready = Mutex::new(VecDeque::from_iter((0..fibers).map(fiber)));
    let step = |random: &mut fastrand::Rng| {
        let (slot, micros) = (random.usize(..), random.u64(..300));
        world.call(slot, &|| nap(micros));
        let next = ready.lock().unwrap().pop_front();
        if let Some(mut next) = next {
            let next = if next.resume() { fiber(random.usize(..1000)) } else { next };
            ready.lock().unwrap().push_back(next);
        }
    };
    thread::scope(|scope| {
        for seed in 0..3 {
            let (world, step) = (&world, &step);
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(seed);
                while world.goes_on() {
                    let mut own = random.fork();
                    elsewhere(|| {
                        #[cfg(unix)]
                        mask_all_signals(if seed == 0 {
                            libc::SIG_BLOCK
                        } else {
                            libc::SIG_UNBLOCK
                        });
                        (0..own.u32(1..8)).for_each(|_| step(&mut own));
                    });
                }
            });
        }
        let replace = || {
            for slot in
                world.current.iter().cycle().take_while(|_| world.cache.stats().cycles < CYCLES)
            {
                world.cache.free(slot.swap(world.compile(), SeqCst) as *const u8).unwrap();
            }
        };
        let outcome = scope.spawn(replace).join();
        world.is_over.store(1, SeqCst);
        outcome.unwrap();
    });
    let stats = world.cache.stats();
    assert!(stats.freed > 100 * CYCLES && stats.failed_cycles == 0, "{stats:?}");
}
