//! Runs one workload under the MMTk plan that its argument names, and prints what happened.
//!
//! Each of two carriers has coroutines that are parked in compiled code, with lists that only those frames and that code
//! refer to. They replace the function every round, and a third thread frees the old versions meanwhile.

mod binding;
mod cells;
#[cfg(all(unix, target_arch = "x86_64"))]
#[path = "x86_64.rs"]
mod compiler;

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use codecache::{Carrier, CodeCache, Config, Walker};
use continuations::{Continuation, Resumed, StackConfig, StackPool, Suspender};
use mmtk::MMTKBuilder;
use mmtk::util::opaque_pointer::VMMutatorThread;

use binding::Runtime;
use cells::List;

const CARRIERS: usize = 2;
const TASKS: usize = 200;
const ROUNDS: u64 = 40;
/// Each round, one task in so many gets a number, and as many end.
const STRIDE: usize = 10;
/// How many dead cells are made before each live one, so that there is something to compact.
const GARBAGE: usize = 16;

/// What compiled code passes back to the host.
struct Context<'a> {
    port: &'a Suspender<u64, u64>,
    thread: VMMutatorThread,
}

type Gather = extern "C" fn(*const ()) -> u64;

/// Parks until the task is given a number, or zero for none.
extern "C" fn receive(task: &Context<'_>) -> u64 {
    task.port.suspend(0)
}

extern "C" fn cons(task: &Context<'_>, head: u64, tail: List) -> List {
    let carrier = Carrier::current().expect("compiled code runs on a carrier");
    codecache::with_roots(carrier, [tail], |[tail]| {
        (0..GARBAGE).for_each(|_| _ = cells::cons(task.thread, u64::MAX, 0));
        cells::cons(task.thread, head, tail.get())
    })
}

extern "C" fn total(list: List, constant: List) -> u64 {
    // SAFETY: the first has been in a stack map, and the second in a heap word.
    unsafe { cells::sum(list) + cells::sum(constant) }
}

struct Task {
    coroutine: Continuation<u64, u64>,
    expected: u64,
}

impl Task {
    fn send(&mut self, carrier: Carrier, number: u64) {
        assert_eq!(self.coroutine.resume(carrier, number), Resumed::Suspended(0));
        self.expected += number;
    }

    fn finish(mut self, carrier: Carrier) {
        assert_eq!(self.coroutine.resume(carrier, 0), Resumed::Returned(self.expected));
    }
}

fn mutate(carrier: Carrier, thread: VMMutatorThread) {
    let Runtime { cache, mmtk, .. } = Runtime::get();
    // SAFETY: no continuation here borrows a thread-local.
    let stacks = unsafe { StackPool::new(cache.registry(), StackConfig::default()) }.unwrap();
    let (gather, mut tasks) = (cache.entry::<Gather>(), Vec::<Task>::new());
    for round in 1..=ROUNDS {
        let constant = 1_000_000 * round;
        compiler::publish(cache, &gather, || cells::cons(thread, constant, 0)).unwrap();
        tasks.drain(..tasks.len() / STRIDE).for_each(|task| task.finish(carrier));
        while tasks.len() < TASKS {
            let gather = gather.clone();
            let run = move |port: &Suspender<_, _>, _| {
                let context = Context { port, thread };
                gather.call(carrier, ((&raw const context).cast(),)).unwrap()
            };
            let coroutine = Continuation::new(&stacks, run).unwrap();
            tasks.push(Task { coroutine, expected: constant });
            tasks.last_mut().unwrap().send(carrier, 0);
        }
        let chosen = tasks.iter_mut().skip(round as usize % STRIDE).step_by(STRIDE / 2);
        chosen.for_each(|task| task.send(carrier, round));
        if round % 10 == 0 {
            mmtk.handle_user_collection_request(thread, true, true);
            cache.reclaim().unwrap();
        }
    }
    assert!(gather.versions() < ROUNDS as usize / 2, "old versions go while tasks are parked");
    tasks.into_iter().for_each(|task| task.finish(carrier));
}

fn main() {
    let plan = std::env::args().nth(1).expect("the argument names a plan");
    // A worker that panicked alone would leave the carriers stopped.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort()
    }));

    let mut builder = MMTKBuilder::new_no_env_vars();
    // The last two start a collection after every 128 KiB.
    let options = format!(
        "plan={plan} threads=2 gc_trigger=FixedHeapSize:64m stress_factor=131072 precise_stress=false"
    );
    assert!(builder.set_options_bulk_by_str(&options), "MMTk refuses `{options}`");
    let mut config = Config::default();
    (config.walker, config.threshold) = (Walker::Precise, Some(1));
    config.deadline = Duration::from_secs(60);
    let runtime = Runtime::start(CodeCache::new(config).unwrap(), &builder);

    let background = runtime.cache.reclaim_in_background().unwrap();
    std::thread::scope(|scope| {
        (0..CARRIERS).for_each(|_| _ = scope.spawn(|| runtime.attach(mutate)))
    });
    drop(background);
    runtime.cache.reclaim().unwrap();

    let stats = runtime.cache.stats();
    assert_eq!((stats.freed, stats.failed_cycles), (CARRIERS as u64 * ROUNDS, 0));
    assert!(runtime.cache.missing_anchors().is_empty());
    println!("collections {}", runtime.collections.lock().unwrap());
    println!("nursery_collections {}", runtime.nursery_collections.load(Relaxed));
    println!("stack_roots_moved {}", runtime.stack_roots_moved.load(Relaxed));
    println!("code_roots_moved {}", runtime.code_roots_moved.load(Relaxed));
}
