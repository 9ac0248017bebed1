//! What Exuvia's other crates build on. It is no part of the public API, and changes freely.

pub use crate::arch::has_shadow_stack;
pub use crate::divert::{Diversion, divert_own_stacks, expect_unwinders, note_code};
pub use crate::sync::throttle::Throttle;
pub use crate::sys::{have_other_threads_been_killed, keeping_errno, sleep, undisturbed};
pub use crate::sys::{settle_in, using_thread_locals};

/// The steps of a `fork`.
pub mod fork {
    pub use crate::fork::*;
}

/// What ThreadSanitizer is told in a C program.
pub mod tsan {
    pub use crate::tsan::*;
}
pub use crate::thread::{Erasable, Traces};
pub use crate::thread::{Misuse, Running, Scope, Spilled};
pub use crate::thread::{try_after_switch, try_before_switch, try_detach_thread};
pub use crate::unattached::Unattached;
