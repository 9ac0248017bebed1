//! `walk_all_stack_frames` on real coroutines: each stack once, in the state it was in.

use corosensei::stack::{DefaultStack, Stack as _};
use corosensei::{Coroutine, CoroutineResult};
use stackwalk::{
    Anchor, Carrier, CodeAddr, Error, Frame, Registry, Stack, StackAddr, StackBounds, StackState,
    WalkOptions, Walker,
};
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// Counts the bytes that each thread has allocated and not freed.
struct Counting;

thread_local!(static LIVE_BYTES: Cell<isize> = const { Cell::new(0) });

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.set(LIVE_BYTES.get() + layout.size() as isize);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE_BYTES.set(LIVE_BYTES.get() - layout.size() as isize);
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn carrier() -> Carrier {
    Carrier::current().unwrap()
}

fn options() -> WalkOptions {
    let mut options = WalkOptions::new(CodeAddr(0)..CodeAddr(0), Walker::Precise);
    options.deadline *= 20;
    options
}

/// Runs `work` beneath a marker frame.
fn marked<R>(marker: u64, work: impl FnOnce() -> R) -> R {
    let (anchors, anchor) = (carrier().anchors(), Anchor::marker(marker));
    // SAFETY: the anchor is on the running stack, and stays put until it is popped.
    unsafe { anchors.push(&anchor) };
    let result = work();
    // SAFETY: pushed above.
    unsafe { anchors.pop(&anchor) };
    result
}

/// A registered coroutine whose stack has one marker frame.
struct Green {
    stack: Stack,
    coroutine: Coroutine<(), (), ()>,
}

// SAFETY: these tests keep nothing on a coroutine's stack that belongs to a thread.
unsafe impl Send for Green {}

impl Green {
    /// Runs `step` each time it is resumed.
    fn new(registry: &Registry, marker: u64, mut step: impl FnMut() + 'static) -> Self {
        let memory = DefaultStack::new(128 << 10).unwrap();
        let (low, high) = (StackAddr(memory.limit().get()), StackAddr(memory.base().get()));
        // SAFETY: `stack` is dropped before `coroutine`, which owns the memory.
        let stack = unsafe { registry.register_stack(StackBounds { low, high }) }.unwrap();
        let coroutine = Coroutine::with_stack(memory, move |yielder, ()| {
            marked(marker, || {
                loop {
                    step();
                    carrier().suspending(|| yielder.suspend(()));
                }
            })
        });
        Self { stack, coroutine }
    }

    fn parked(registry: &Registry, marker: u64) -> Self {
        let mut green = Self::new(registry, marker, || ());
        green.resume();
        green
    }

    fn resume(&mut self) {
        // SAFETY: the switch is to this stack, which comes back through `suspending`.
        let mounted = unsafe { carrier().mount(&mut self.stack) };
        assert_eq!(self.coroutine.resume(()), CoroutineResult::Yield(()));
        mounted.unmount();
    }
}

impl Drop for Green {
    fn drop(&mut self) {
        // SAFETY: nothing refers to the frames, whose destructors would only free memory.
        unsafe { self.coroutine.force_reset() };
    }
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
    let mut inner = Green::new(&registry, 2, move || {
        for stopped in [false, true] {
            let expected = [(0, Native, 0), (1, Mounted, 1), (2, Mounted, 2), (3, Parked, 0)];
            assert_eq!(census(&of_registry, stopped), expected);
        }
    });
    let mut outer = Green::new(&registry, 1, move || inner.resume());
    let _unstarted = Green::new(&registry, 4, || ());
    let run = |_| {
        let _parked = Green::parked(&registry, 3);
        marked(0, || outer.resume());
    };
    registry.attach(run).unwrap();
    assert_eq!(census(&registry, false), [(1, Parked, 0), (2, Parked, 0)]);
}

#[test]
fn every_stack_is_visited_once_while_carriers_mount_join_and_leave() {
    let registry = Registry::new();
    let greens = registry.attach(|_| (0..32).map(|i| Green::parked(&registry, i)).collect());
    let queue: Mutex<VecDeque<_>> = Mutex::new(greens.unwrap());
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
        let walks: Vec<_> = (0..600).map(|walk| census(&registry, walk % 3 == 0)).collect();
        stop.store(true, SeqCst);
        walks
    });
    for walk in walks {
        assert!(walk.iter().map(|&(marker, ..)| marker).eq(0..32), "{walk:?}");
    }
}

#[test]
fn visitor_can_stop_early_or_panic() {
    let registry = Registry::new();
    let _greens = registry.attach(|_| [0, 1, 2].map(|i| Green::parked(&registry, i))).unwrap();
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
        let green = Green::parked(&registry, 1);
        let id = green.stack.id();
        assert_eq!(marked(0, || frames(carrier.stack_id())), Some(vec![Frame::Marker(0)]));
        assert_eq!(frames(id), Some(vec![Frame::Marker(1)]));
        drop(green);
        let next = Green::parked(&registry, 2);
        assert_eq!((next.stack.id().slot(), frames(id)), (id.slot(), Some(vec![])));
    };
    registry.attach(run).unwrap();
}

#[test]
fn a_hundred_walks_of_twenty_thousand_stacks_leak_nothing() {
    let registry = Registry::new();
    let run = |_| {
        let greens: Vec<_> = (0..20_000).map(|i| Green::parked(&registry, i)).collect();
        assert_eq!(census(&registry, false).len(), greens.len());
        let before = LIVE_BYTES.get();
        for walk in 0..100 {
            assert_eq!(census(&registry, walk % 2 == 0).len(), greens.len());
        }
        assert_eq!(LIVE_BYTES.get(), before);
    };
    registry.attach(run).unwrap();
}

#[test]
fn misuse_is_refused() {
    let registry = Registry::new();
    let nested = registry.attach(|_| Registry::new().attach(|_| ())).unwrap();
    assert!(matches!(nested, Err(Error::AlreadyAttached)));
    let in_coroutine = corosensei::on_stack(DefaultStack::default(), || registry.attach(|_| ()));
    assert!(matches!(in_coroutine, Err(Error::NotOnNativeStack)));
    assert!(registry.take_dirty_stacks().is_some() && registry.take_dirty_stacks().is_none());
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
