//! What Exuvia's other crates build on. It is no part of the public API, and changes freely.

// A walk of the stacks that have run, taken in slices.
pub use crate::registry::{refuses_walks, refusing_walks};
pub use crate::roots::collector::scan_with;
pub use crate::walk::{DirtyStacks, Progress, Visitor, Walk};

// Sending return addresses elsewhere, and erasing those that a call has left.
pub use crate::divert::{Diversion, divert_own_stacks, expect_unwinders, note_code};
pub use crate::thread::{Erasable, Traces};

// Checking the precise walker.
pub use crate::arch::{ends_with_call, prefetch};
pub use crate::walk::find_unanchored;

// Threads and fibers that never attach.
pub use crate::unattached::Unattached;
pub use crate::unwind::Pointers;

// Calls with no carrier, and addresses that are loaded with one.
pub use crate::call::Call;
pub use crate::thread::{ThisThread, ThreadLayout, call_table_number, note_loaded};
pub use crate::walk::await_calls;

// A thread's steps, for callers that have neither closures nor panics.
pub use crate::thread::{Misuse, Running, Scope, Spilled};
pub use crate::thread::{try_after_switch, try_before_switch, try_detach_thread};

// Living in the host's process.
pub use crate::arch::has_shadow_stack;
pub use crate::sync::throttle::Throttle;
pub use crate::sys::{have_other_threads_been_killed, settle_in};
pub use crate::sys::{keeping_errno, sleep, undisturbed, using_thread_locals};

/// The steps of a `fork`.
pub mod fork {
    pub use crate::fork::*;
}

/// What ThreadSanitizer is told in a C program.
pub mod tsan {
    pub use crate::tsan::*;
}
