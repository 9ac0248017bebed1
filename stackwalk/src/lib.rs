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
mod anchor;
mod arch;
mod blocking;
#[cfg(not(loom))]
mod capture;
mod carrier;
mod carrier_record;
mod carrier_word;
mod error;
mod frames;
mod handshake;
mod mount;
mod pass;
mod pause;
#[doc(hidden)]
pub mod planted;
mod registry;
mod roster;
#[cfg(not(loom))]
pub mod signal;
mod slot;
mod stack;
mod stack_word;
#[doc(hidden)]
pub mod sync;
mod table;
mod visit;
mod walk;
mod world;

pub use addr::{CodeAddr, ReturnAddr, StackAddr, StackBounds};
pub use anchor::{Anchor, Anchors};
pub use blocking::blocking;
#[cfg(not(loom))]
pub use capture::Interrupts;
pub use carrier::{Carrier, CarrierHandle, CarrierId, POLL_MASK};
pub use error::Error;
pub use frames::{Frame, Walker};
pub use mount::Mounted;
pub use pause::{Pause, PauseKind};
pub use registry::Registry;
pub use stack::Stack;
pub use stack_word::StackId;
pub use table::MAX_STACKS;
pub use visit::{StackInfo, StackState, Visitor, WalkOptions};
pub use walk::{DirtyStacks, Progress, Walk};
pub use world::World;
