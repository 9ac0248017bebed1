//! Walking the threads and fibers that tell the registry nothing.
//!
//! The threads are found by asking the system. A fiber's memory has been added once, and no switch is reported. Both
//! are read conservatively, after the carriers have answered, and come to the visitor as reports like any other.
//!
//! | file | its job |
//! | --- | --- |
//! | `survey.rs` | one walk's work here: rounds, until every thread and fiber has been read, or the deadline |
//! | `round.rs` | one try at having seen every thread, and at reading some fibers while none runs |
//! | `reading.rs` | the registers and stacks of one thread |
//!
//! It rests on rules 24 to 26.

mod reading;
mod round;
mod survey;

pub(crate) use survey::Survey;

use crate::addr::{CodeAddr, StackAddr, StackBounds};
use crate::arch;
use crate::error::Error;
use crate::sync::plain::Mutex;
use crate::thread::in_younger_frame;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::OnceLock;

/// The stacks of a process that a registry does not know. A walk of that registry whose options have it visits those too.
#[derive(Default)]
pub struct Unattached {
    /// Taken before any thread is suspended, and held for as long as a fiber may be read.
    fibers: Mutex<Fibers>,
    /// Only the open walk takes it.
    memory: Mutex<survey::Memory>,
    may_run_anywhere: OnceLock<Box<CodeTest>>,
}

type CodeTest = dyn Fn(CodeAddr, bool) -> bool + Send + Sync;

impl Unattached {
    /// Says which code may run on a fiber that was never added, since something else keeps it. Any other fails the walk
    /// that sees it there. The test is made by the first call alone, and is run while no thread is suspended.
    /// It is told whether the thread was running that address. Otherwise it was a word of the stack, which may be stale.
    pub fn allow_anywhere<T: Fn(CodeAddr, bool) -> bool + Send + Sync + 'static>(
        &self,
        test: impl FnOnce() -> T,
    ) {
        if self.may_run_anywhere.get().is_none() {
            // A fork holds this lock, and so never finds the cell half set.
            let _fibers = self.fibers.lock();
            self.may_run_anywhere.get_or_init(|| Box::new(test()));
        }
    }

    /// Has walks read all of `memory` from now on.
    ///
    /// # Safety
    /// It is private to this process, and stays mapped until it is removed. Parts of it may be guard pages.
    pub unsafe fn add_fiber(&self, memory: StackBounds) -> Result<(), Error> {
        let mut fibers = self.fibers.lock();
        let before = fibers.0.range(..memory.high).next_back();
        match before.filter(|&(_, &high)| high > memory.low) {
            _ if memory.high <= memory.low => Err(Error::Misuse("a fiber's stack cannot be empty")),
            Some((&other, _)) => Err(Error::StackOverlaps { stack: memory.low, other }),
            None => Ok(_ = fibers.0.insert(memory.low, memory.high)),
        }
    }

    /// Once it has returned, no walk reads the memory that was added at `low`.
    pub fn remove_fiber(&self, low: StackAddr) -> Result<(), Error> {
        self.fibers.lock().0.remove(&low).map(drop).ok_or(Error::StackNotAdded { stack: low })
    }

    /// Keeps other threads out, across a fork.
    pub fn freeze(&self) -> impl Sized {
        self.fibers.lock()
    }

    /// Runs `work`, whose frames a walk that it makes leaves out of this thread's stack (rule 13).
    #[inline(never)]
    pub fn leaving_out<R>(work: impl FnOnce() -> R) -> R {
        struct Restore(Option<StackAddr>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CALLERS_END.set(self.0);
            }
        }
        arch::with_registers_on_stack(|sp| {
            let _outer = Restore(CALLERS_END.replace(Some(sp)));
            in_younger_frame(work)
        })
    }
}

thread_local! {
    /// Where the frames end that the innermost `leaving_out` was called from. Their registers are among them.
    static CALLERS_END: Cell<Option<StackAddr>> = const { Cell::new(None) };
}

/// The high end of each, by its low end.
#[derive(Default)]
struct Fibers(BTreeMap<StackAddr, StackAddr>);

impl Fibers {
    fn contain(&self, sp: StackAddr) -> bool {
        self.0.range(..=sp).next_back().is_some_and(|(_, &high)| sp <= high)
    }

    /// Those that begin at `low` or above, in order.
    fn from(&self, low: StackAddr) -> impl Iterator<Item = StackBounds> {
        self.0.range(low..).map(|(&low, &high)| StackBounds { low, high })
    }
}

impl fmt::Debug for Unattached {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Unattached").finish_non_exhaustive()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn frames_are_left_out_only_until_the_work_returns() {
        Unattached::leaving_out(|| {
            let outer = CALLERS_END.get();
            assert!(Unattached::leaving_out(|| CALLERS_END.get()) < outer);
            assert_eq!(CALLERS_END.get(), outer);
        });
        assert_eq!(CALLERS_END.get(), None);
    }
}
