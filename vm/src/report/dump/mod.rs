//! What every task is doing, and which retired code it holds: see [`Vm::dump`](crate::Vm::dump).

mod render;

use std::sync::Arc;

pub(crate) use render::list;

use super::GuestBacktrace;

/// All the stacks of a VM at one moment, with identical ones grouped.
///
/// It displays as a report that shows a few stacks for each function and activity, and counts the
/// rest. The alternate form, `{:#}`, shows every group and every held body.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dump {
    /// Ordered by owner and activity, and then from the largest. Each task is in exactly one.
    pub groups: Vec<Group>,
    /// The numbers of the scheduler's carriers that were running no task.
    pub idle_carriers: Vec<usize>,
    /// The bodies that are retired and not yet freed, oldest first.
    pub retired: Vec<RetiredBody>,
}

/// Stacks with the same owner, activity and frames.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Group {
    /// Whose they are.
    pub owner: Owner,
    /// What they are doing.
    pub activity: Activity,
    /// How many there are.
    pub count: usize,
    /// The numbers of the channels or carriers that the activity speaks of, in order, each once.
    pub places: Vec<usize>,
    /// The frames of each, through all the continuations that it has resumed.
    pub backtrace: GuestBacktrace,
    /// Whether the carrier reached no safepoint and had to be interrupted. Interpreted frames are
    /// then missing, and compiled ones may be stale.
    pub approximate: bool,
}

/// Whose a stack is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Owner {
    /// It is that of `main`, on carrier 0.
    Main,
    /// A task that was spawned with this function.
    Task(Arc<str>),
    /// A continuation that nobody is resuming. Any other is part of its resumer's backtrace.
    Continuation,
}

/// What a stack's owner is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Activity {
    /// It runs on a carrier.
    Running,
    /// It holds a carrier in `block`.
    Blocking,
    /// It is ready, and waits for its turn.
    Runnable,
    /// It waits to send on a channel.
    Sending,
    /// It waits to receive from a channel.
    Receiving,
    /// It waits in `sleep`.
    Sleeping,
    /// It waits to be resumed.
    Suspended,
    /// It has never run.
    Unstarted,
}

/// Compiled code that no call can reach any more.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RetiredBody {
    /// The function that it was compiled for.
    pub function: Arc<str>,
    /// Which of that function's bodies it is.
    pub version: u32,
    /// Its length.
    pub bytes: usize,
    /// The groups with a frame in it, as indices into [`Dump::groups`]. With none, it only awaits
    /// a cycle.
    pub holders: Vec<usize>,
}
