//! An allocator for JIT code that frees a function safely while threads and fibers are still inside it.
//!
//! ```
//! use codecache::{CodeCache, Config};
//!
//! # #[cfg(target_arch = "x86_64")]
//! # let code = [0xb8, 42, 0, 0, 0, 0xc3];
//! # #[cfg(target_arch = "aarch64")]
//! # let code = 0xd65f03c0_52800540_u64.to_le_bytes();
//! let cache = CodeCache::new(Config::default())?;
//! let mut memory = cache.allocate(code.len())?;
//! memory.write(0, &code)?;
//! // SAFETY: the code is a complete function of this type.
//! let answer: extern "C" fn() -> u32 = unsafe { memory.finish() }?;
//!
//! assert_eq!(answer(), 42);
//! cache.free(answer as *const u8)?;
//! # Ok::<(), codecache::Error>(())
//! ```
//!
//! The memory is reused once no thread or fiber is in the function, or can return to it. The cache finds the threads
//! for itself, so a call costs nothing extra.
//!
//! | to | call |
//! | --- | --- |
//! | make a cache | [`CodeCache::new`] |
//! | make a function | [`CodeCache::allocate`], then [`Region::write`] or [`Region::bytes_mut`], then [`Region::finish`] |
//! | free one, from any thread | [`CodeCache::free`] |
//! | run functions on a fiber | [`CodeCache::add_fiber_stack`], [`CodeCache::remove_fiber_stack`] |
//! | free memory of your own as safely | [`CodeCache::free_later`] |
//!
//! # Your duties
//!
//! 1. Free a function only when nothing leads to it any more, and let a thread that has already read its address call it
//!    before that thread next sleeps, waits for input or an event, or switches fibers.
//! 2. If functions run on fibers, add each fiber's stack to the cache before it runs one.
//! 3. Keep the cache for as long as any of its functions may run.
//!
//! That is all that most programs need, and `docs/allocator.md` is its manual. The rest of this crate is for a runtime
//! that cooperates, to make freeing faster and more exact: begin at [`CodeCache`].

// The numbered rules that comments cite are those of `docs/architecture.md`.

mod allocator;
mod arch;
mod body;
mod cache;
mod checking;
mod code;
mod config;
#[cfg(feature = "cranelift")]
pub mod cranelift;
mod data;
mod deferred_panic;
mod eh_frame;
mod error;
mod eviction;
mod extent;
mod foreign;
mod fork;
mod glue;
mod growth;
mod invalidate;
mod ledger;
mod observer;
mod patch;
mod reclaim;
mod retained;
mod rewrite;
pub mod roots;
mod sites;
mod space;
mod stats;
mod store;
mod symbol;
mod sys;
pub mod tools;
mod unwinder;

#[cfg(feature = "corosensei")]
pub use allocator::fiber_stack::FiberStack;
pub use body::{BodyId, Location};
pub use checking::MissingAnchor;
pub use code::{Address, Batch, CodeCache, Entry, EntryCell, Function, Held, Pin, Region, Untyped};
pub use config::{Config, Reclaimer};
pub use error::Error;
pub use eviction::Admission;
pub use glue::{Landed, LandedFrame, Landing, Register, with_roots};
pub use observer::{Body, Observer, Phase, PhaseKind};
pub use patch::{CallSite, DataWord, Patches, Target};
pub use reclaim::{Background, Cycle, Slice};
pub use retained::{Holder, Retained};
pub use rewrite::Rewrite;
pub use stackwalk::{self, Carrier, CodeAddr, Walker};
pub use stats::{Backing, Coherence, Stats};
pub use symbol::{FunctionRow, LineRow, Symbol};
