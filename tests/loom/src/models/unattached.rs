//! Threads and fibers that tell the registry nothing, and are read in their sleep.
//!
//! The model plays the kernel. One return address moves between memory and the registers of a thread that is awake,
//! where no walk sees it. A walk that does not report it must have ended after it was gone for good.

use stackwalk::internal::Unattached;
use stackwalk::sync::{PlayedProcess, PlayedThread};
use stackwalk::{CodeAddr, Registry, StackAddr, StackBounds, WalkOptions, Walker};
use std::cell::Cell;
use std::io::Write;
use std::ops::ControlFlow;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

const RETURN_ADDRESS: usize = 0x10_0000;
const FIBER: StackBounds = StackBounds { low: StackAddr(0x8000), high: StackAddr(0x8040) };

thread_local! {
    /// In how many executions the walk missed the address, and in how many it found it.
    static OUTCOMES: Cell<[usize; 2]> = const { Cell::new([0; 2]) };
}

struct Scene {
    registry: Registry,
    unattached: Arc<Unattached>,
}

impl Scene {
    fn finds_it(&self) -> bool {
        let code = CodeAddr(RETURN_ADDRESS)..CodeAddr(RETURN_ADDRESS + 1);
        let (mut options, mut is_found) = (WalkOptions::new(code, Walker::Precise), false);
        options.deadline = Duration::MAX;
        self.unattached.include_in(&mut options);
        let visit = |_: &_, frames: &[_]| {
            is_found |= !frames.is_empty();
            ControlFlow::Continue(())
        };
        self.registry.walk_all_stack_frames(&options, visit).unwrap();
        is_found
    }
}

/// One step of thread `id`, after which it is awake or asleep.
fn step(id: i32, is_awake: bool, change: impl FnOnce(&mut PlayedProcess)) {
    PlayedProcess::with(|process| {
        let thread = process.threads.get_mut(&id).unwrap();
        *thread = PlayedThread { run_time: thread.run_time + 1, is_awake, ..*thread };
        change(process);
    });
}

fn push(stack: StackBounds) -> impl FnOnce(&mut PlayedProcess) {
    move |process| _ = process.memory.insert(stack.low.0, RETURN_ADDRESS)
}

fn pop(stack: StackBounds) -> impl FnOnce(&mut PlayedProcess) {
    move |process| _ = process.memory.remove(&stack.low.0).unwrap()
}

fn own(id: i32) -> StackBounds {
    PlayedProcess::stack_of(id)
}

/// Thread 1 sleeps. After `prepare`, a walk races `program`, at whose end the address lies in one place. Last of all
/// the thread with the highest id returns for good, and exits.
fn check(prepare: fn(&Scene), program: fn()) {
    let mut loom = loom::model::Builder::new();
    loom.preemption_bound.get_or_insert(4);
    (loom.max_branches, loom.max_duration, loom.max_permutations) = (5000, None, None);
    loom.check(move || {
        PlayedProcess { threads: [(1, PlayedThread::default())].into(), ..Default::default() }
            .install();
        let scene = Scene { registry: Registry::new(), unattached: Arc::default() };
        prepare(&scene);
        let has_returned = Rc::new(Cell::new(false));
        let noted = has_returned.clone();
        let host = loom::thread::spawn(move || {
            program();
            PlayedProcess::with(|process| {
                process.threads.pop_last();
                process.memory.clear();
                noted.set(true);
            });
        });
        let (is_found, was_gone) = (scene.finds_it(), has_returned.get());
        host.join().unwrap();
        if !is_found && !was_gone {
            // Past the test harness, which would keep a panic's message from the parent of a planted bug.
            let _ = writeln!(std::io::stderr(), "a walk missed a frame of an unattached stack");
            std::process::exit(101);
        }
        let mut outcomes = OUTCOMES.get();
        outcomes[usize::from(is_found)] += 1;
        OUTCOMES.set(outcomes);
    });
    assert!(!OUTCOMES.get().contains(&0), "the race must both find and miss the frame");
}

#[test]
fn sleeper_returns_into_the_code_and_calls_out_again() {
    check(
        |_| step(1, false, push(own(1))),
        || {
            step(1, true, pop(own(1)));
            step(1, false, push(own(1)));
        },
    );
}

#[test]
fn sleeper_enters_the_code_between_two_walks() {
    check(
        |scene| {
            assert!(!scene.finds_it());
            step(1, false, push(own(1)));
        },
        || (),
    );
}

#[test]
fn address_is_handed_to_a_new_thread() {
    check(
        |_| step(1, false, push(own(1))),
        || {
            step(1, true, |process| {
                process.threads.insert(2, PlayedThread::default());
                push(own(2))(process);
            });
            step(1, false, pop(own(1)));
        },
    );
}

#[test]
fn address_is_handed_to_a_new_thread_with_a_lower_id() {
    check(
        |_| {
            step(1, false, |process| {
                process.threads.insert(2, PlayedThread::default());
                process.threads.get_mut(&1).unwrap().started_at = 1;
                push(own(2))(process);
            })
        },
        || {
            step(1, false, push(own(1)));
            step(2, false, pop(own(2)));
        },
    );
}

/// A thread blocks every signal while it starts another, so a walk may have to come back to it.
#[test]
fn address_is_handed_on_by_a_thread_that_cannot_be_read_yet() {
    check(
        |_| step(1, true, |process| _ = process.threads.insert(2, PlayedThread::default())),
        || {
            step(2, false, push(own(2)));
            step(1, false, |_| ());
        },
    );
}

#[test]
fn sleeper_wakes_to_run_a_fiber() {
    check(
        |scene| {
            // SAFETY: the memory is only played.
            unsafe { scene.unattached.add_fiber(FIBER) }.unwrap();
            step(1, false, push(FIBER));
        },
        || {
            step(1, true, pop(FIBER));
            step(1, false, push(FIBER));
        },
    );
}
