//! A JIT code cache that frees single functions while threads and coroutines are parked inside them.
//!
//! Write machine code into a [`Region`] and publish it under an [`Entry`]. Publishing another body
//! there *retires* the first, and a cycle frees it once no stack will return into it.
//!
//! ```
//! use codecache::{CodeCache, Config};
//!
//! # #[cfg(target_arch = "x86_64")]
//! # fn returning(n: u8) -> [u8; 6] { [0xb8, n, 0, 0, 0, 0xc3] }
//! # #[cfg(target_arch = "aarch64")]
//! # fn returning(n: u8) -> [u8; 8] { (0xd65f03c0_52800000 | (n as u64) << 5).to_le_bytes() }
//! let cache = CodeCache::new(Config::default())?;
//! let answer = cache.entry::<extern "C" fn() -> u32>();
//!
//! for version in [41, 42] {
//!     let code = returning(version); // your compiler
//!     let mut region = cache.reserve(code.len(), 16)?;
//!     region.write(0, &code)?;
//!     // SAFETY: the code is a complete function of the entry's type.
//!     unsafe { cache.publish(&answer, region) }?;
//! }
//!
//! assert_eq!(cache.attach(|carrier| answer.call(carrier, ()))?, Some(42));
//! assert_eq!(cache.reclaim()?.freed, 1);
//! # Ok::<(), codecache::Error>(())
//! ```
//!
//! Threads that run the code [attach](CodeCache::attach) to the cache, and coroutines register their
//! stacks with its [`registry`](CodeCache::registry). The cost of a cycle follows the stacks that
//! ran since the last one, not the stacks that exist. The cache starts no thread and installs no
//! signal handler unless asked to.
//!
//! # The contract
//!
//! [Publishing](CodeCache::publish) is the one `unsafe` step. By it you promise:
//!
//! 1. The region holds code that is sound to call as the entry's type: with any arguments, unless that
//!    is an `unsafe fn`. Any
//!    [unwind information](Symbol::eh_frame) describes it truly.
//! 2. It runs only on carriers of this cache that are not blocked, on their own or registered stacks.
//! 3. A call into it keeps its return address undisguised, on its stack or in a callee-saved
//!    register. Any other copy of its address is under a [`Pin`] or a [hold](Entry::hold), among the
//!    [`Config::code_roots`], or in a body that has declared it with [`Region::calls`]. One loaded from an [`EntryCell`] is called
//!    before the next safepoint, block or switch. With [`Config::interrupts`] any instruction can be
//!    a safepoint, so until the call it must also stay undisguised in a register or on the stack.
//! 4. Whatever else it refers to outlives it: see [`Region::calls_through`] and [`Region::attach`].
//!    So does the cache, for as long as the code may run. A region that it calls is published
//!    before it runs.
//! 5. With [`Walker::Precise`], it keeps frame pointers, and each call out of the cache that may
//!    reach a safepoint pushes an [anchor](stackwalk::Anchor). With [`Walker::Bracketed`], it runs
//!    only inside [`Entry::call`], [`call!`] or a hold, on the same stack.
//!
//! The numbered rules that comments cite are those of `docs/architecture.md`.

mod allocator;
mod arch;
mod body;
mod cache;
mod code;
mod config;
#[cfg(feature = "cranelift")]
pub mod cranelift;
mod deferred_panic;
mod eh_frame;
mod error;
mod eviction;
mod extent;
mod fork;
mod growth;
mod invalidate;
mod ledger;
mod observer;
mod patch;
mod reclaim;
mod retained;
pub mod roots;
mod sites;
mod space;
mod stats;
mod store;
mod symbol;
mod sys;
pub mod tools;
mod unwinder;

pub use body::{BodyId, Location};
pub use code::{Batch, CodeCache, Entry, EntryCell, Function, Held, Pin, Region, Untyped};
pub use config::{Config, Reclaimer};
pub use error::Error;
pub use eviction::Admission;
pub use invalidate::{Landed, Landing};
pub use observer::{Body, Observer, Phase, PhaseKind};
pub use patch::{CallSite, DataWord, Patches, Target};
pub use reclaim::{Background, Cycle, Slice};
pub use retained::{Holder, Retained};
pub use stackwalk::{self, Carrier, CodeAddr, Walker};
pub use stats::{Backing, Coherence, Stats};
pub use symbol::{FunctionRow, LineRow, Symbol};
