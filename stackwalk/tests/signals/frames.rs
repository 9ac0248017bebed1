//! Putting frames on a stack, and finding them.

use std::hint::black_box;
use std::ops::{ControlFlow, Range};

use stackwalk::{CodeAddr, Error, Frame, Interrupts, Registry, StackInfo, WalkOptions, Walker};

pub(super) use testkit::anchored;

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
