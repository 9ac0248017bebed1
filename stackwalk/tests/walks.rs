//! `walk_all_stack_frames` on real coroutines: each stack once, in the state it was in.

use stackwalk::internal::{DirtyStacks, Progress};
use stackwalk::{
    Anchor, Carrier, CodeAddr, Error, Frame, Registry, Stack, StackAddr, StackBounds, StackId,
    StackState, WalkOptions, Walker,
};
use std::collections::VecDeque;
use std::ops::{ControlFlow, Range};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use testkit::{CountingAllocator, Green, WALKERS, anchored, marked};

#[global_allocator]
static HEAP: CountingAllocator = CountingAllocator;

/// Addresses that nothing else in the process holds. A walker never reads through them.
const CODE: usize = 0x5eed << 20;

fn options() -> WalkOptions {
    let mut options = WalkOptions::new(CodeAddr(CODE)..CodeAddr(2 * CODE), Walker::Precise);
    options.deadline *= 20;
    options
}

/// A coroutine with one marker frame, which runs `step` each time it is resumed.
fn stepping(registry: &Registry, marker: u64, mut step: impl FnMut() + 'static) -> Green {
    Green::new(registry, move |park| {
        marked(marker, || {
            loop {
                step();
                park();
            }
        })
    })
}

fn parked(registry: &Registry, marker: u64) -> Green {
    let mut green = stepping(registry, marker, || ());
    assert!(!green.resume());
    green
}

/// The marker, state and depth of every frame that one walk finds, in order of marker.
fn census(registry: &Registry, stopped: bool) -> Vec<(u64, StackState, usize)> {
    let mut seen = Vec::new();
    let visitor = |stack: &stackwalk::StackInfo, frames: &[Frame]| {
        assert_eq!(stack.carrier.is_none(), stack.state == StackState::Parked);
        seen.extend(frames.iter().map(|frame| match *frame {
            Frame::Marker(marker) => (marker, stack.state, stack.depth),
            other => panic!("{other:?} is no marker"),
        }));
        ControlFlow::Continue(())
    };
    match stopped {
        true => registry.stop_the_world(&options(), |world| world.walk_all_stack_frames(visitor)),
        false => registry.walk_all_stack_frames(&options(), visitor),
    }
    .unwrap();
    seen.sort_by_key(|&(marker, ..)| marker);
    seen
}

#[test]
fn native_nested_and_parked_stacks_are_each_visited_once() {
    use StackState::{Mounted, Native, Parked};
    let registry = Registry::new();
    let of_registry = registry.clone();
    let mut inner = stepping(&registry, 2, move || {
        for stopped in [false, true] {
            let expected = [(0, Native, 0), (1, Mounted, 1), (2, Mounted, 2), (3, Parked, 0)];
            assert_eq!(census(&of_registry, stopped), expected);
        }
    });
    let mut outer = stepping(&registry, 1, move || assert!(!inner.resume()));
    let _unstarted = stepping(&registry, 4, || ());
    let run = |_| {
        let _parked = parked(&registry, 3);
        marked(0, || outer.resume());
    };
    registry.attach(run).unwrap();
    assert_eq!(census(&registry, false), [(1, Parked, 0), (2, Parked, 0)]);
}

/// A coroutine that is parked, whenever it is, holding the `n`th address of the code.
fn holding(registry: &Registry, n: usize) -> Green {
    let mut green = Green::new(registry, move |park| {
        anchored(Anchor::holder(CodeAddr(CODE + n)), || {
            loop {
                park()
            }
        })
    });
    assert!(!green.resume());
    green
}

/// The coroutines that one walk visits, in order, each with the addresses that it holds.
fn holdings(registry: &Registry, walker: Walker, stopped: bool) -> Vec<(StackId, Vec<usize>)> {
    let (mut options, mut seen) = (options(), Vec::new());
    options.walker = walker;
    let visitor = |stack: &stackwalk::StackInfo, frames: &[Frame]| {
        let held = frames.iter().map(|frame| frame.code().unwrap().0 - CODE);
        seen.extend((stack.state != StackState::Native).then(|| (stack.id, held.collect())));
        ControlFlow::Continue(())
    };
    match stopped {
        true => registry.stop_the_world(&options, |world| world.walk_all_stack_frames(visitor)),
        false => registry.walk_all_stack_frames(&options, visitor),
    }
    .unwrap();
    seen.sort();
    seen
}

#[test]
fn every_stack_is_visited_once_while_carriers_mount_join_and_leave() {
    let registry = Registry::new();
    let greens = registry.attach(|_| Vec::from_iter((1..=32).map(|n| holding(&registry, n))));
    let queue = VecDeque::from(greens.unwrap());
    let (ids, queue) = (Vec::from_iter(queue.iter().map(Green::id)), Mutex::new(queue));
    let stop = AtomicBool::new(false);
    let shift = |_| {
        for _ in 0..50 {
            let mut green = queue.lock().unwrap().pop_front().unwrap();
            green.resume();
            queue.lock().unwrap().push_back(green);
        }
    };
    let walks = std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                while !stop.load(SeqCst) {
                    registry.attach(shift).unwrap();
                    std::thread::yield_now();
                }
            });
        }
        let walkers = WALKERS.into_iter().chain([Walker::Bracketed]).cycle();
        let walks: Vec<_> = (0..600)
            .zip(walkers)
            .map(|(walk, walker)| holdings(&registry, walker, walk % 4 == 0))
            .collect();
        stop.store(true, SeqCst);
        walks
    });
    for walk in walks {
        assert!(walk.iter().map(|(id, _)| id).eq(&ids), "{walk:?}");
        assert!(walk.iter().zip(1..).all(|((_, held), n)| held.contains(&n)), "{walk:?}");
    }
}

/// A stack in a vector, on which nothing runs. It is left holding the `n`th address of the code.
fn pretend_to_run(stack: &mut Stack, memory: &mut [usize], n: usize) {
    memory[memory.len() - 1] = CODE + n;
    let sp = StackAddr(memory.as_ptr_range().end.expose_provenance() - size_of::<usize>());
    // SAFETY: no switch is made, and the one live word is at `sp`.
    unsafe { Carrier::current().unwrap().mount(stack).unmount_at(sp) };
}

#[test]
fn copied_stack_is_read_where_it_lies_and_the_next_coroutine_at_home() {
    let registry = Registry::new();
    let (mut home, copy) = (vec![0; 8], vec![CODE + 2; 8]);
    let Range { start, end } = home.as_ptr_range();
    let bounds = StackBounds { low: StackAddr(start.addr()), high: StackAddr(end.addr()) };
    // SAFETY: the stack is dropped before the memory.
    let mut stack = unsafe { registry.register_stack(bounds) }.unwrap();
    let held = || holdings(&registry, Walker::Conservative, false).pop().map(|(_, held)| held);
    let run = |_| {
        pretend_to_run(&mut stack, &mut home, 1);
        assert_eq!(held(), Some(vec![1]));
        let distance = copy.as_ptr().expose_provenance().wrapping_sub(start.addr());
        // SAFETY: `copy` is as long as `home`, and outlives the frames.
        unsafe { stack.relocate(|| distance.cast_signed()) };
        assert_eq!(held(), Some(vec![2]));
        stack.discard_frames();
        assert_eq!(held(), None);
        pretend_to_run(&mut stack, &mut home, 3);
        assert_eq!(held(), Some(vec![3]));
    };
    registry.attach(run).unwrap();
}

#[test]
fn walk_that_is_left_open_gives_the_next_an_error_and_can_still_be_finished() {
    let registry = Registry::new();
    let _green = registry.attach(|_| parked(&registry, 0)).unwrap();
    let mut walk = DirtyStacks::new(&registry).begin(&options(), None).unwrap().unwrap();
    let mut impatient = options();
    impatient.deadline = Duration::ZERO;
    let error = registry.stop_the_world(&impatient, |_| ()).unwrap_err();
    assert_eq!(error.to_string(), "another walk was left unfinished for 1s: finish it or drop it");

    // One that is only slow is waited for.
    std::thread::scope(|scope| {
        let mut next = None;
        let mut slow = |_: &_, _: &_| {
            next = Some(scope.spawn(|| registry.stop_the_world(&impatient, |_| ())));
            std::thread::sleep(Duration::from_millis(1200));
            ControlFlow::Continue(())
        };
        assert_eq!(walk.walk_all_stack_frames(None, &mut slow).unwrap(), Progress::Finished);
        drop(walk);
        next.unwrap().join().unwrap().unwrap();
    });
}

#[test]
fn visitor_can_stop_early_or_panic() {
    let registry = Registry::new();
    let _greens = registry.attach(|_| [0, 1, 2].map(|i| parked(&registry, i))).unwrap();
    let mut visits = 0;
    let stop = |_: &_, _: &_| {
        visits += 1;
        ControlFlow::Break(())
    };
    registry.walk_all_stack_frames(&options(), stop).unwrap();
    assert_eq!(visits, 1);

    let panicking =
        || registry.walk_all_stack_frames(&options(), |_, _| panic!("the visitor's own"));
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(panicking)).is_err());
    assert_eq!(census(&registry, true).len(), 3);
}

#[test]
fn stopped_world_finds_a_stack_by_its_id_until_it_ends() {
    let registry = Registry::new();
    let frames =
        |id| registry.stop_the_world(&options(), |w| w.frames(id).map(<[_]>::to_vec)).unwrap();
    let run = |carrier: Carrier| {
        let green = parked(&registry, 1);
        let id = green.id();
        assert_eq!(marked(0, || frames(carrier.stack_id())), Some(vec![Frame::Marker(0)]));
        assert_eq!(frames(id), Some(vec![Frame::Marker(1)]));
        drop(green);
        let next = parked(&registry, 2);
        assert_eq!((next.id().slot(), frames(id)), (id.slot(), Some(vec![])));
    };
    registry.attach(run).unwrap();
}

#[test]
fn a_hundred_walks_of_twenty_thousand_stacks_leak_nothing() {
    let registry = Registry::new();
    let run = |_| {
        let greens: Vec<_> = (0..20_000).map(|i| parked(&registry, i)).collect();
        assert_eq!(census(&registry, false).len(), greens.len());
        let before = HEAP.held();
        for walk in 0..100 {
            assert_eq!(census(&registry, walk % 2 == 0).len(), greens.len());
        }
        assert_eq!(HEAP.held(), before);
    };
    registry.attach(run).unwrap();
}

#[test]
fn walk_inside_a_walk_is_refused_unless_it_is_of_another_registry() {
    let (registry, other) = (Registry::new(), Registry::new());
    let _green = registry.attach(|_| parked(&registry, 0)).unwrap();
    let mut outcomes = Vec::new();
    let mut meddle = || {
        let stop = |registry: &Registry| registry.stop_the_world(&options(), |_| ());
        outcomes.push(matches!((stop(&registry), stop(&other)), (Err(Error::NestedWalk), Ok(()))));
        ControlFlow::Continue(())
    };
    registry.walk_all_stack_frames(&options(), |_, _| meddle()).unwrap();
    _ = registry.stop_the_world(&options(), |_| meddle()).unwrap();
    assert_eq!((outcomes, census(&registry, false).len()), (vec![true, true], 1));
}

#[test]
fn exit_from_rust_with_a_zero_frame_pointer_is_no_frame() {
    let registry = Registry::new();
    let run = |carrier: Carrier| {
        let anchor = Anchor::exit(StackAddr(0), stackwalk::ReturnAddr(0x1234));
        // SAFETY: the anchor is on the running stack, and its address is outside the code range.
        unsafe { carrier.anchors().push(&anchor) };
        let found = census(&registry, false);
        // SAFETY: pushed above.
        unsafe { carrier.anchors().pop(&anchor) };
        found
    };
    assert_eq!(registry.attach(run).unwrap(), []);
}
