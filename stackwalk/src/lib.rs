//! Walks every stack of a runtime that has fibers, each exactly once, while its threads go on running.
//!
//! A [`Registry`] knows which stacks exist, and which thread has each of them now. A thread *attaches* to it while it runs
//! compiled code, and a [`Carrier`] is the proof of that. A fiber's memory is registered as a [`Stack`], which a thread
//! *mounts* when it switches to that fiber. [`Registry::walk_all_stack_frames`] then visits the threads' own stacks and every
//! fiber's, whether that is running, parked or in the middle of a switch.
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
//! This crate knows nothing of code lifetimes, and switches no stack itself. To free compiled code, use `exuvia-codecache`,
//! which is built on it. `docs/walking.md` shows how to use it alone.

// The numbered rules that comments cite are those of `docs/architecture.md`.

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
