//! A small optimising runtime, in Rust and Cranelift IR alone.
//!
//! Its compiler folds a global into a function, and calls that function directly. Thousands of coroutines are parked
//! inside it, with lists that a generational collector keeps moving. When the global changes, every version of the
//! function is freed under its frames, which go on in an interpreter.

mod compiler;
mod heap;
mod interpreter;
mod registers;

use std::cell::RefCell;
use std::error::Error;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering::Relaxed};

use codecache::{Carrier, CodeCache, Config, Walker, with_roots};
use compiler::Compiler;
use continuations::{Continuation, Resumed, StackConfig, StackPool, Suspender};
use heap::{Heap, List};

const TASKS: usize = 3000;
const ROUNDS: i64 = 40;
/// Each round, one task in so many gets a number.
const STRIDE: usize = 10;
const YOUNG_CELLS: usize = 1000;
const OLD_CELLS: usize = 30_000;

/// Where a task receives its numbers.
type Port = Suspender<i64, i64>;
type Run = extern "C" fn(*const Port) -> i64;

/// What the compiler assumes to be constant.
static RATE: AtomicI64 = AtomicI64::new(1);
static DEOPTIMISED: AtomicUsize = AtomicUsize::new(0);

thread_local!(static HEAP: RefCell<Option<Heap>> = const { RefCell::new(None) });

fn with_heap<R>(work: impl FnOnce(&mut Heap) -> R) -> R {
    HEAP.with_borrow_mut(|heap| work(heap.as_mut().expect("the heap is made first")))
}

/// Parks until the task is given a number, or zero for none.
extern "C" fn receive(task: &Port) -> i64 {
    task.suspend(0)
}

extern "C" fn cons(head: i64, tail: List) -> List {
    let carrier = Carrier::current().expect("compiled code runs on a carrier");
    // A collection may move the tail, which only this frame has.
    with_roots(carrier, [tail], |[tail]| {
        with_heap(|heap| {
            while heap.is_full() {
                heap.collect_young().expect("no other thread can hold it up");
            }
            heap.cons(head, tail.get())
        })
    })
}

struct Task {
    coroutine: Continuation<i64, i64>,
    expected: i64,
}

impl Task {
    fn send(&mut self, carrier: Carrier, number: i64) {
        assert_eq!(self.coroutine.resume(carrier, number), Resumed::Suspended(0));
        self.expected += number * RATE.load(Relaxed);
    }

    fn finish(mut self, carrier: Carrier) {
        assert_eq!(self.coroutine.resume(carrier, 0), Resumed::Returned(self.expected));
    }
}

fn simulate(cache: &CodeCache, carrier: Carrier) -> Result<(), Box<dyn Error>> {
    HEAP.set(Some(Heap::new(cache, YOUNG_CELLS, OLD_CELLS)));
    let config = StackConfig::default().size(128 << 10);
    // SAFETY: no continuation here parks while it borrows a thread-local.
    let stacks = unsafe { StackPool::new(cache.registry(), config) }?;
    let run = cache.entry::<Run>();
    let mut compiler = Compiler::new(cache, &run)?;
    let mut tasks = Vec::<Task>::new();

    for round in 1..=ROUNDS {
        if round % 15 == 0 {
            RATE.fetch_add(1, Relaxed);
            compiler.speculative().invalidate()?;
            assert_eq!(cache.await_invalidations()?, [], "no frame goes on at the old rate");
            // The collector moves what the frames hold after their code has gone, as well as before.
            with_heap(Heap::collect_all)?;
            assert_eq!(compiler.speculative().versions(), 0, "with thousands of frames in them");
        }
        let constant = 1000 * round;
        let allocate = move || with_heap(|heap| heap.constant(constant)) as u64;
        compiler.optimise(RATE.load(Relaxed), allocate)?;

        // The oldest tasks end, and new ones begin in this version.
        tasks.drain(..tasks.len().min(TASKS / 30)).for_each(|task| task.finish(carrier));
        while tasks.len() < TASKS {
            let run = run.clone();
            let coroutine = Continuation::new(&stacks, move |task, _| {
                run.call(carrier, (task,)).expect("the function is compiled")
            })?;
            let mut task = Task { coroutine, expected: constant };
            task.send(carrier, 0);
            tasks.push(task);
        }
        let chosen = tasks.iter_mut().skip(round as usize % STRIDE).step_by(STRIDE);
        chosen.for_each(|task| task.send(carrier, round));
        if round % 20 == 0 {
            with_heap(Heap::collect_all)?;
        }
    }
    let young = with_heap(|heap| heap.stacks_read.clone());
    assert!(young.len() > 10 && young[1..].iter().all(|&read| read < TASKS), "{young:?}");

    tasks.into_iter().for_each(|task| task.finish(carrier));
    cache.reclaim()?;
    assert_eq!(cache.stats().pad_bytes, 0, "nothing is left of the invalidated code");
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut config = Config::default();
    config.walker = Walker::Precise;
    let cache = CodeCache::new(config)?;
    cache.attach(|carrier| simulate(&cache, carrier))??;
    let frames = DEOPTIMISED.load(Relaxed);
    assert!(frames > TASKS);
    println!("{frames} frames were deoptimised, and every sum and every register was right");
    Ok(())
}
