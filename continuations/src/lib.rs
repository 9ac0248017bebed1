//! Walkable continuations on guarded stacks, with a work-stealing scheduler, channels and timers.
//!
//! A [`Continuation`] is a fiber: a stack that can be suspended and resumed. It registers itself with a
//! [`stackwalk::Registry`] and reports its own switches. So a code cache that uses that registry finds its frames, whether it is
//! running, nested in another or parked. `docs/continuations.md` is the manual.
//!
//! ```
//! use continuations::{Continuation, Resumed, StackConfig, StackPool};
//!
//! let registry = stackwalk::Registry::new();
//! // SAFETY: no continuation suspends while it borrows a thread-local.
//! let pool = unsafe { StackPool::new(&registry, StackConfig::default()) }?;
//! let mut sum = Continuation::new(&pool, |suspender, first: i32| {
//!     let second = suspender.suspend(first);
//!     first + second
//! })?;
//! registry.attach(|carrier| {
//!     assert_eq!(sum.resume(carrier, 2), Resumed::Suspended(2));
//!     assert_eq!(sum.resume(carrier, 3), Resumed::Returned(5));
//! })?;
//! # Ok::<(), continuations::Error>(())
//! ```
//!
//! | feature | what it does |
//! | --- | --- |
//! | `scheduler` | adds `Scheduler`, which runs tasks on a few threads, with `Channel` and stacks that tasks can share |
//! | `sanitizer` | tells AddressSanitizer of each switch, and links only in a build that has it |

// Only the scheduler and the models use compact stacks.
#![cfg_attr(not(feature = "scheduler"), allow(dead_code, unused_imports))]

mod continuation;
mod error;
#[cfg(loom)]
pub mod model;
#[cfg(feature = "scheduler")]
mod scheduler;
mod stack;
mod sys;

pub use continuation::{Continuation, Portable, Resumed, Suspender};
pub use error::{Error, Result};
#[cfg(feature = "scheduler")]
pub use scheduler::{
    Channel, CloseError, Failure, Handle, Scheduler, SchedulerConfig, Sharing, TaskInfo, TaskState,
    WaitError,
};
pub use stack::{PoolStats, StackConfig, StackPool};
pub use stackwalk;
pub use sys::trim_core_dump;
