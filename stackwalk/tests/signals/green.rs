//! Just enough of a runtime to put frames on green stacks.

use std::hint::black_box;
use std::ops::{ControlFlow, Range};

use corosensei::stack::{DefaultStack, Stack as _};
use corosensei::{Coroutine, CoroutineResult};
use stackwalk::{
    Anchor, Carrier, CodeAddr, Error, Frame, Interrupts, Registry, Stack, StackAddr, StackBounds,
    StackInfo, WalkOptions, Walker,
};

use super::*;

/// Addresses that nothing else in the process holds. A walker never reads through them.
pub(super) const CODE: Range<CodeAddr> = CodeAddr(0x1234_0000_0000)..CodeAddr(0x1235_0000_0000);

/// Runs `work` above a frame that holds the `n`th address of [`CODE`].
#[inline(never)]
pub(super) fn holding<R>(n: usize, work: impl FnOnce() -> R) -> R {
    let mut word = CODE.start.0 + n;
    black_box(&mut word);
    let result = work();
    black_box(&word);
    result
}

pub(super) fn anchored(anchor: Anchor, work: impl FnOnce()) {
    let anchors = Carrier::current().unwrap().anchors();
    // SAFETY: the anchor stays in this frame until it is popped. Only samplers follow it.
    unsafe { anchors.push(&anchor) };
    work();
    // SAFETY: it was pushed above.
    unsafe { anchors.pop(&anchor) };
}

/// Options with which a carrier is interrupted at once.
pub(super) fn interrupting(signal: Signal) -> WalkOptions {
    let mut interrupts = Interrupts::new(signal);
    interrupts.patience = Duration::ZERO;
    let mut options = WalkOptions::new(CODE, Walker::Conservative);
    (options.interrupts, options.deadline) = (Some(interrupts), Duration::from_secs(120));
    options
}

/// A visited stack, and which addresses of [`CODE`] were found on it.
pub(super) type Seen = (StackInfo, Vec<usize>);

pub(super) fn walk(
    registry: &Registry,
    options: &WalkOptions,
    stop_the_world: bool,
) -> Result<Vec<Seen>, Error> {
    let mut seen = Vec::new();
    let visitor = |stack: &StackInfo, frames: &[Frame]| {
        let held = frames.iter().filter_map(|frame| Some(frame.code()?.0 - CODE.start.0));
        seen.push((*stack, held.collect()));
        ControlFlow::Continue(())
    };
    match stop_the_world {
        true => registry.stop_the_world(options, |world| world.walk_all_stack_frames(visitor))?,
        false => registry.walk_all_stack_frames(options, visitor)?,
    }
    Ok(seen)
}

/// A coroutine on a registered stack. It must run to its end.
pub(super) struct Green {
    stack: Stack,
    coroutine: Coroutine<(), (), ()>,
}

impl Green {
    /// `body` is given a function that suspends it.
    pub(super) fn new(registry: &Registry, body: impl FnOnce(&dyn Fn()) + 'static) -> Green {
        let memory = DefaultStack::new(1 << 20).unwrap();
        let (low, high) = (StackAddr(memory.limit().get()), StackAddr(memory.base().get()));
        // SAFETY: the fields' order drops the registration before the memory.
        let stack = unsafe { registry.register_stack(StackBounds { low, high }) }.unwrap();
        let coroutine = Coroutine::with_stack(memory, |yielder, ()| {
            body(&|| Carrier::current().unwrap().suspending(|| yielder.suspend(())))
        });
        Green { stack, coroutine }
    }

    /// Gives whether it can be resumed again.
    pub(super) fn resume(&mut self) -> bool {
        // SAFETY: the switch follows at once, and comes back through `suspending` or by ending.
        let mounted = unsafe { Carrier::current().unwrap().mount(&mut self.stack) };
        let suspended = matches!(self.coroutine.resume(()), CoroutineResult::Yield(()));
        if suspended {
            mounted.unmount()
        } else {
            mounted.finish()
        }
        suspended
    }
}
