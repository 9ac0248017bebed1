//! Decides when a function without a body is worth compiling.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

/// Interpreted calls after which a function is hot.
const HOT: u32 = 100;

/// Interpreted calls after which it is worth waiting for the compiler.
const OVERDUE: u32 = 2000;

/// The most calls that a function waits out after the cache has refused it.
const LONGEST_WAIT: u32 = 1 << 20;

/// Counts the calls of a function while it has no body; compiled calls count nothing.
///
/// All accesses are Relaxed, and none is a read-modify-write: a lost count only delays a compile.
#[derive(Default)]
pub(crate) struct CallCounter {
    calls: AtomicU32,
    /// Calls to interpret before trying again. A refusal costs a compile and a cycle, so this
    /// doubles with each in a row.
    wait: AtomicU32,
    has_been_tried: AtomicBool,
}

/// What one more call has made of a function.
pub(crate) enum Hotness {
    /// The cache refused it too recently to ask again.
    Refused,
    Cold,
    Hot,
    Overdue,
}

impl CallCounter {
    pub(crate) fn count_call(&self) -> Hotness {
        let calls = self.calls.load(Relaxed).saturating_add(1);
        self.calls.store(calls, Relaxed);
        match calls {
            _ if calls <= self.wait.load(Relaxed) => Hotness::Refused,
            ..HOT => Hotness::Cold,
            HOT..OVERDUE => Hotness::Hot,
            _ => Hotness::Overdue,
        }
    }

    /// The cache would rather have no compile just now. Asking costs about as much as a call.
    pub(crate) fn postpone(&self) {
        let calls = self.calls.load(Relaxed).min(OVERDUE);
        self.calls.store(calls, Relaxed);
        self.wait.store(calls + calls.min(HOT), Relaxed);
    }

    pub(crate) fn has_been_tried(&self) -> bool {
        self.has_been_tried.load(Relaxed)
    }

    pub(crate) fn note_compile(&self, installed: bool) {
        self.has_been_tried.store(true, Relaxed);
        let wait =
            if installed { 0 } else { (2 * self.wait.load(Relaxed)).clamp(HOT, LONGEST_WAIT) };
        self.wait.store(wait, Relaxed);
        self.calls.store(0, Relaxed);
    }
}
