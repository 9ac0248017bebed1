//! What a walk is asked to do, and what its visitor is told.

use crate::addr::CodeAddr;
use crate::carrier::CarrierId;
use crate::stack::StackId;
use crate::unwind::{Frame, Search, Walker};
use std::ops::{ControlFlow, Range};
use std::time::Duration;

/// How to walk.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WalkOptions {
    /// Where JIT code lives. Only frames in this range are reported.
    pub code: Range<CodeAddr>,
    /// How frames are found.
    pub walker: Walker,
    /// How long a carrier may take to answer before the walk fails. Five seconds by default.
    pub deadline: Duration,
    /// How to reach a carrier that does not answer. With `None`, the default, no signal is sent.
    #[cfg(not(loom))]
    pub interrupts: Option<crate::Interrupts>,
    /// Whether the registry's pause observer hears of this walk. Off by default.
    pub report_pauses: bool,
}

impl WalkOptions {
    /// The default for [`deadline`](Self::deadline).
    pub const DEFAULT_DEADLINE: Duration = Duration::from_secs(5);

    /// Options to find frames of `code` with `walker`.
    pub fn new(code: Range<CodeAddr>, walker: Walker) -> Self {
        Self {
            code,
            walker,
            deadline: Self::DEFAULT_DEADLINE,
            #[cfg(not(loom))]
            interrupts: None,
            report_pauses: false,
        }
    }

    pub(crate) fn search(&self) -> Search {
        Search { code: self.code.clone(), walker: self.walker }
    }
}

/// What a stack was doing at the moment it was walked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StackState {
    /// It is a carrier's own stack, running or beneath a continuation.
    Native,
    /// A carrier was about to switch to it.
    Mounting,
    /// It was running, or beneath a nested continuation.
    Mounted,
    /// A carrier had just switched away from it.
    Unmounting,
    /// No carrier had it.
    Parked,
}

/// Which stack a visitor is looking at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StackInfo {
    /// The stack.
    pub id: StackId,
    /// What it was doing.
    pub state: StackState,
    /// The carrier that had it, unless it was parked.
    pub carrier: Option<CarrierId>,
    /// How many stacks lay beneath it on that carrier.
    pub depth: usize,
    /// Whether a signal caught that carrier away from any safepoint, so that the frames were found
    /// conservatively.
    pub interrupted: bool,
}

/// Receives the stacks of a walk. It is called only on the walking thread, which counts as blocked
/// meanwhile, and with no stack claimed. Any closure of the shape of [`stack`](Self::stack) is one.
pub trait Visitor {
    /// One stack and its frames, youngest first. `Break` stops the walk.
    fn stack(&mut self, stack: &StackInfo, frames: &[Frame]) -> ControlFlow<()>;

    /// In a walk of dirty stacks: every stack that had this slot before `current` has ended.
    fn superseded(&mut self, current: StackId) {
        let _ = current;
    }
}

impl<F: FnMut(&StackInfo, &[Frame]) -> ControlFlow<()>> Visitor for F {
    fn stack(&mut self, stack: &StackInfo, frames: &[Frame]) -> ControlFlow<()> {
        self(stack, frames)
    }
}

/// The frames of a stack that was on a carrier, copied for the visitor to see later.
pub(crate) struct Report {
    pub(crate) stack: StackInfo,
    pub(crate) frames: Vec<Frame>,
}
