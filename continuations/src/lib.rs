//! Walkable continuations on guarded stacks, with a work-stealing scheduler, channels and timers.
//!
//! A [`Continuation`] is a stack that can be suspended and resumed. Each is registered with a
//! [`stackwalk::Registry`], so a walk finds its frames whether it is running, nested in another or
//! parked.
//!
//! ```
//! use continuations::{Continuation, Resumed, StackConfig, StackPool};
//!
//! let registry = stackwalk::Registry::new();
//! let pool = StackPool::new(&registry, StackConfig::default())?;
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
//! | feature | |
//! | --- | --- |
//! | `scheduler` | `Scheduler`, which runs tasks on a few threads; `Channel`; compact stacks |
//! | `sanitizer` | tells AddressSanitizer of each switch; links only in such a build |

// The models use compact stacks without the scheduler, which has the only use for some of their parts.
#![cfg_attr(loom, allow(dead_code))]

#[cfg(any(feature = "scheduler", loom))]
mod compact;
mod continuation;
mod error;
mod fiber;
mod memory;
#[cfg(loom)]
pub mod model;
mod pool;
#[cfg(feature = "scheduler")]
mod scheduler;
#[cfg(any(feature = "scheduler", loom))]
mod slab;

pub use continuation::{Continuation, Portable, Resumed, Suspender};
pub use error::{Error, Result};
pub use pool::{StackConfig, StackPool};
#[cfg(feature = "scheduler")]
pub use scheduler::{
    Channel, CloseError, Failure, Handle, Scheduler, SchedulerConfig, TaskInfo, TaskState,
    WaitError,
};
pub use stackwalk;
