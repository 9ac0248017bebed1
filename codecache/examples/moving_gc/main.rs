//! A moving, generational collector under compiled list code, with thousands of coroutines parked inside it, while
//! that code is redefined and freed.

mod compiler;
mod heap;

use std::cell::{Cell, RefCell};
use std::error::Error;

use codecache::stackwalk::{Anchor, ReturnAddr, StackAddr};
use codecache::{Carrier, CodeCache, Config, Walker};
use compiler::Compiler;
use continuations::{Continuation, Resumed, StackConfig, StackPool, Suspender};
use heap::{Heap, List};

const TASKS: usize = 3000;
const ROUNDS: i64 = 60;
/// Each round, one task in so many gets a number.
const STRIDE: usize = 10;
const YOUNG_CELLS: usize = 1000;
const OLD_CELLS: usize = 30_000;

type Gather = extern "C" fn(*const Suspender<i64, i64>) -> i64;

thread_local!(static HEAP: RefCell<Option<Heap>> = const { RefCell::new(None) });

fn with_heap<R>(work: impl FnOnce(&mut Heap) -> R) -> R {
    HEAP.with_borrow_mut(|heap| work(heap.as_mut().expect("the heap is made first")))
}

/// Runs `work` with `anchors` pushed.
fn anchored<R>(anchors: &[Anchor], work: impl FnOnce() -> R) -> R {
    let list = Carrier::current().expect("compiled code runs on a carrier").anchors();
    // SAFETY: each describes this stack, and stays on it until they are popped together.
    anchors.iter().for_each(|anchor| unsafe { list.push(anchor) });
    let result = work();
    // SAFETY: it was pushed first.
    unsafe { list.pop(&anchors[0]) };
    result
}

/// Parks until the task is given a number, or zero for none.
extern "C" fn receive(task: &Suspender<i64, i64>, _: usize, fp: StackAddr, pc: ReturnAddr) -> i64 {
    anchored(&[Anchor::exit(fp, pc)], || task.suspend(0))
}

extern "C" fn cons(head: i64, tail: List, fp: StackAddr, pc: ReturnAddr) -> List {
    // A collection may move the tail, which only this frame has.
    let references = [Cell::new(tail)];
    anchored(&[Anchor::exit(fp, pc), Anchor::roots(&references)], || {
        with_heap(|heap| {
            while heap.is_full() {
                heap.collect_young(|_| false).expect("no other thread can hold it up");
            }
            heap.cons(head, references[0].get())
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
        self.expected += number;
    }

    /// Says whether its sum was right.
    fn finish(mut self, carrier: Carrier) -> bool {
        self.coroutine.resume(carrier, 0) == Resumed::Returned(self.expected)
    }
}

/// Gives how many sums were wrong. With `is_careless`, the last collection overlooks one stack that has run.
fn run(cache: &CodeCache, carrier: Carrier, is_careless: bool) -> Result<usize, Box<dyn Error>> {
    HEAP.set(Some(Heap::new(cache, YOUNG_CELLS, OLD_CELLS)));
    // SAFETY: no continuation here borrows a thread-local.
    let stacks =
        unsafe { StackPool::new(cache.registry(), StackConfig::default().size(128 << 10)) }?;
    let gather = cache.entry::<Gather>();
    let mut compiler = Compiler::new(cache, &gather)?;
    let (mut tasks, mut wrong, mut freed) = (Vec::new(), 0, 0);

    for round in 1..=ROUNDS {
        let constant = 1000 * round;
        compiler.redefine(move || with_heap(|heap| heap.constant(constant)) as u64)?;
        // The oldest tasks end, so that their version dies, and new ones begin in this one.
        let oldest = tasks.drain(..tasks.len().min(TASKS / 30));
        wrong += oldest.map(|task: Task| task.finish(carrier)).filter(|is_right| !is_right).count();
        while tasks.len() < TASKS {
            let gather = gather.clone();
            let coroutine = Continuation::new(&stacks, move |task, _| {
                gather.call(carrier, (task,)).expect("the function is compiled")
            })?;
            let mut task = Task { coroutine, expected: 2 * constant };
            task.send(carrier, 0);
            tasks.push(task);
        }
        tasks
            .iter_mut()
            .skip(round as usize % STRIDE)
            .step_by(STRIDE)
            .for_each(|task| task.send(carrier, round));
        if round % 20 == 0 {
            freed += with_heap(Heap::collect_all)?;
        }
    }
    assert!(freed > 20, "old versions go with their last frames");
    let young = with_heap(|heap| heap.stacks_read.clone());
    assert!(young.len() > 10 && young[1..].iter().all(|&read| read < TASKS), "{young:?}");

    tasks[0].send(carrier, 1);
    let overlooked = tasks[0].coroutine.stack_id().filter(|_| is_careless);
    with_heap(|heap| heap.collect_young(|stack| Some(stack.id) == overlooked))?;
    Ok(wrong
        + tasks.into_iter().map(|task| task.finish(carrier)).filter(|is_right| !is_right).count())
}

fn main() -> Result<(), Box<dyn Error>> {
    for (is_careless, wrong) in [(false, 0), (true, 1)] {
        let mut config = Config::default();
        config.walker = Walker::Precise;
        let cache = CodeCache::new(config)?;
        assert_eq!(cache.attach(|carrier| run(&cache, carrier, is_careless))??, wrong);
    }
    println!("every sum was right, and one was wrong when one stack was overlooked");
    Ok(())
}
