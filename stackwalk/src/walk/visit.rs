//! What a walk is asked to do, and what its visitor is told.

use super::capture::Interrupts;
use crate::addr::CodeAddr;
use crate::id::StackId;
use crate::registry::StackInfo;
use crate::sync::Arc;
use crate::unattached::Unattached;
use crate::unwind::{Frame, Pointers, Search, Walker};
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
    /// How long a carrier may take to answer before the walk fails. By default it is
    /// [the registry's](crate::Registry::deadline).
    pub deadline: Duration,
    /// How to reach a carrier that does not answer. With `None`, the default, no signal is sent.
    pub interrupts: Option<Interrupts>,
    /// Whether the registry's pause observer hears of this walk. Off by default.
    pub report_pauses: bool,
    /// For a walk that somebody waits for, where threads may outnumber cores. A carrier that takes longer than this to
    /// answer was probably off its core, so it then sleeps, to let the other late ones and the walker run. With over two
    /// running carriers to a core, they all do. They go on once the walk has ended, or after about 1 ms and 0.1 ms for
    /// each of them, and are not asked again for twice that time. With `None`, the default, none does.
    pub make_way_after: Option<Duration>,
    pub(super) awaits_calls: bool,
    finds_unanchored: bool,
    pub(crate) pointers: Option<Pointers>,
    pub(super) unattached: Option<Arc<Unattached>>,
}

impl Unattached {
    /// Has walks with these options visit the unattached stacks too.
    pub fn include_in(self: &Arc<Self>, options: &mut WalkOptions) {
        options.unattached = Some(self.clone());
    }
}

impl Pointers {
    /// Has walks with these options report pointers too.
    pub fn include_in(self, options: &mut WalkOptions) {
        options.pointers = Some(self);
    }
}

/// Has precise walks with these options also report the words that may be frames with no anchor.
pub fn find_unanchored(options: &mut WalkOptions) {
    options.finds_unanchored = true;
}

impl WalkOptions {
    /// The [deadline](crate::Registry::deadline) of a new registry.
    pub const DEFAULT_DEADLINE: Duration = crate::registry::DEFAULT_DEADLINE;
    /// As the deadline of a walk or a scan, this value stands for that of the registry.
    pub const INHERITED_DEADLINE: Duration = Duration::new(5, 1);

    /// Options to find frames of `code` with `walker`.
    pub fn new(code: Range<CodeAddr>, walker: Walker) -> Self {
        Self {
            code,
            walker,
            deadline: Self::INHERITED_DEADLINE,
            interrupts: None,
            report_pauses: false,
            make_way_after: None,
            awaits_calls: false,
            finds_unanchored: false,
            pointers: None,
            unattached: None,
        }
    }

    pub(crate) fn search(&self) -> Search {
        let mut search = Search::new(self.code.clone(), self.walker).with(self.pointers.as_ref());
        search.finds_unanchored = self.finds_unanchored;
        search
    }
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
