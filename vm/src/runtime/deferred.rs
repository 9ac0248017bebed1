//! The call that a task or a continuation makes when it first runs.

use std::ptr::NonNull;

use super::arch::{Call, REGISTER_ARGS};
use super::continuation::Link;
use super::{Guest, Machine};
use crate::limits;
use crate::program::Function;

/// It holds the function and not a body, so it picks the version when it starts. At eight words, it
/// fits in a task's record with no allocation.
pub(super) struct Deferred {
    machine: NonNull<Machine>,
    function: NonNull<Function>,
    first_args: [i64; REGISTER_ARGS],
    /// Set when there are more than fit in registers.
    all_args: Option<Box<[i64; limits::PARAMETERS]>>,
}

// SAFETY: both pointers stand for shared references to `Sync` types.
unsafe impl Send for Deferred {}

impl Deferred {
    /// `function` must take this many arguments.
    #[inline(always)]
    pub(super) fn new(guest: &Guest, function: &Function, args: &[i64]) -> Self {
        #[cold]
        fn boxed(args: &[i64]) -> Box<[i64; limits::PARAMETERS]> {
            let mut all = Box::new([0; _]);
            all[..args.len()].copy_from_slice(args);
            all
        }
        Self {
            machine: guest.machine().into(),
            function: function.into(),
            first_args: Call::first_words(args),
            all_args: (args.len() > REGISTER_ARGS).then(|| boxed(args)),
        }
    }

    /// The first arguments go straight to registers, and leave no copy in an older frame.
    ///
    /// # Safety
    ///
    /// This must be a fresh stack of the machine, which must still be running guest code.
    #[inline(always)]
    pub(super) unsafe fn start(self, link: Option<&Link>) -> i64 {
        // SAFETY: the machine is alive, and owns the function.
        let (machine, function) = unsafe { (self.machine.as_ref(), self.function.as_ref()) };
        // SAFETY: the stack is fresh, and a function ignores the words past its arguments.
        unsafe {
            match self.all_args {
                None => Guest::start(machine, link, Call::new(function, &self.first_args)),
                Some(args) => start_wide(machine, link, function, args),
            }
        }
    }
}

/// Moves the arguments off the heap, where they would stay if this stack were abandoned.
///
/// # Safety
///
/// As for [`Guest::start`].
#[inline(never)]
unsafe fn start_wide(
    machine: &Machine,
    link: Option<&Link>,
    function: &Function,
    boxed: Box<[i64; limits::PARAMETERS]>,
) -> i64 {
    let args = *boxed;
    drop(boxed);
    // SAFETY: `Deferred::start` is on a fresh stack, and `args` is as long as any arity.
    unsafe { Guest::start(machine, link, Call::new(function, &args)) }
}
