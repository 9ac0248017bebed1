//! A code cache for JITs, which frees a function safely while threads and fibers are still inside it.
//!
//! [`Entry`]: Entry
//! [`Carrier`]: Carrier
//! [owned]: Region::finish_owned
//! [address]: Region::address
//! [bytes]: Region::bytes_mut
//! [calls]: Region::calls
//! [attach]: Region::attach
//! [add]: CodeCache::add_fiber_stack
//! [remove]: CodeCache::remove_fiber_stack
//! [the contract]: choosing#the-contract
//! [Choosing]: choosing
//!
// The first definition of a link counts, so those above point the page's links at items. Its snippets are excerpts, which
// tests/docs checks, and not doctests.
#![cfg_attr(all(doc, not(doctest)), doc = include_str!("../docs/tutorial.md"))]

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
pub use allocator::owned::{OwnedFn, default_cache};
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

/// Which way to use the cache, and the contract that published code keeps.
///
/// This is a page of the manual, and has no items. The other pages are in the package's `docs` folder. Here, a link to one of
/// those leads to its main item instead.
///
/// [the tutorial]: crate
/// [duties]: crate#your-duties
/// [Adapters]: self
/// [Benchmarks]: self
/// [C and C++]: self
/// [Calls]: Region::calls
/// [Collectors]: roots
/// [Concepts]: self
/// [Cranelift]: self#cargo-features
/// [Data]: Region::attach
/// [Debugging]: tools
/// [Deoptimising]: Landing
/// [Fibers]: CodeCache::attach
/// [Fork]: Config::inheritable
/// [Signals]: Config::interrupts
/// [Tuning]: Config
/// [Unwinding]: Symbol
/// [Walking stacks]: Region::write_exit
///
#[doc = include_str!("../docs/choosing.md")]
#[cfg(all(doc, not(doctest)))]
pub mod choosing {}
