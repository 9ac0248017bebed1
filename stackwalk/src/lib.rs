//! Walks every stack of a runtime with green threads, each exactly once, while they run.
//!
//! A [`Registry`] knows which stacks exist and who owns each of them now. A native thread that may
//! run JIT code is a [`Carrier`]; a coroutine's memory is a [`Stack`], which a carrier *mounts*.
//! [`Registry::walk_all_stack_frames`] visits them all: the carriers' own stacks, the mounted, nested
//! and parked ones, and those in the middle of a mount or an unmount.
//!
//! ```
//! use stackwalk::{CodeAddr, Registry, StackState, WalkOptions, Walker};
//! use std::ops::ControlFlow;
//!
//! let registry = Registry::new();
//! let options = WalkOptions::new(CodeAddr(0x1000)..CodeAddr(0x2000), Walker::Conservative);
//! let mut states = Vec::new();
//! registry.attach(|_carrier| {
//!     registry.walk_all_stack_frames(&options, |stack, _frames| {
//!         states.push(stack.state);
//!         ControlFlow::Continue(())
//!     })
//! })??;
//! assert_eq!(states, [StackState::Native]);
//! # Ok::<(), stackwalk::Error>(())
//! ```
//!
//! This crate knows nothing of code lifetimes, and switches no stack itself. The numbered rules that
//! its comments cite are those of `docs/architecture.md`.

mod addr;
mod arch;
mod call;
mod divert;
mod error;
mod fork;
mod id;
#[doc(hidden)]
pub mod internal;
#[doc(hidden)]
pub mod planted;
mod registry;
pub mod roots;
pub mod signal;
mod stack;
#[doc(hidden)]
pub mod sync;
mod sys;
mod thread;
mod tsan;
mod unattached;
mod unwind;
mod walk;

pub use addr::{CodeAddr, ReturnAddr, StackAddr, StackBounds};
pub use error::Error;
#[doc(hidden)]
pub use id::{CarrierId, MAX_STACKS, StackId};
pub use registry::{POLL_MASK, Pause, PauseKind, Registry, StackInfo, StackState, UnattachedStack};
pub use stack::{Anchor, Anchors, Stack};
pub use thread::{Carrier, CarrierHandle, Mounted, Outgoing, blocking};
pub use unwind::{Frame, Walker};
pub use walk::{Interrupts, WalkOptions, World};
