//! What a walk is told of each stack.

use crate::addr::StackAddr;
use crate::id::{CarrierId, StackId};
use crate::unwind::Findings;

/// What a stack was doing at the moment it was walked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StackState {
    /// It is a carrier's own stack, which is running or has resumed a continuation.
    Native,
    /// A carrier was about to switch to it.
    Mounting,
    /// It was running, or had resumed a nested continuation.
    Mounted,
    /// A carrier had just switched away from it.
    Unmounting,
    /// No carrier had it.
    Parked,
    /// It stands for a call that asks nothing of its thread, as a code cache's `Entry::invoke` makes.
    Calling,
    /// It is a thread's or a fiber's that tells the registry nothing. [`StackInfo::unattached`] says whose.
    Unattached,
}

/// A stack that a walk has found for itself. All of these are reported under one [`StackId`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum UnattachedStack {
    /// The stack and the registers of the thread with this system id.
    Thread(i32),
    /// The fiber's stack that was added at this address.
    Fiber(StackAddr),
}

/// Which stack a visitor is looking at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StackInfo {
    /// The stack.
    pub id: StackId,
    /// What it was doing.
    pub state: StackState,
    /// Whose it is, if it was [unattached](StackState::Unattached).
    pub unattached: Option<UnattachedStack>,
    /// The carrier that had it, unless it was parked.
    pub carrier: Option<CarrierId>,
    /// How many older stacks that carrier had.
    pub depth: usize,
    /// Whether a signal caught that carrier away from any safepoint, so that the frames were found
    /// conservatively.
    pub interrupted: bool,
    /// For a [call](StackState::Calling), whose frames are not read, so that only the address which it entered is
    /// known: the number of the first walk that found it open. Later walks have higher numbers.
    pub unseen_since: Option<u64>,
    /// Whether it was walked precisely, and every [`Frame::Return`](crate::Frame::Return) on it could be
    /// diverted.
    pub divertible: bool,
    /// Whether its thread is blocked and may be unwinding it, so that its frames are diverted only as it wakes.
    pub diverts_itself: bool,
}

impl StackInfo {
    pub(crate) fn new(
        id: StackId,
        state: StackState,
        carrier: Option<CarrierId>,
        depth: usize,
    ) -> Self {
        Self {
            id,
            state,
            unattached: None,
            carrier,
            depth,
            interrupted: false,
            unseen_since: None,
            divertible: false,
            diverts_itself: false,
        }
    }
}

/// What was found on a stack that was on a carrier, copied for the visitor to see later.
pub(crate) struct Report {
    pub(crate) stack: StackInfo,
    pub(crate) found: Findings,
}
