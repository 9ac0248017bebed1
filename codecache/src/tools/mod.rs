//! [`Observer`](crate::Observer)s that tell debuggers and profilers about bodies.
//!
//! Each works from the [`Symbol`](crate::Symbol) that a body was described with, whichever compiler
//! made it, and all but `Trace` pass over bodies that have none.
//!
//! | observer | feature | what it gives |
//! | --- | --- | --- |
//! | `GdbJit` | `gdb` | names, lines, backtraces and breakpoints in gdb and lldb, on Linux |
//! | `JitDump` | `jitdump` | names and lines in `perf report`, on Linux |
//! | `Trace` | `trace` | a timeline of cycles, pauses, installs and frees, for Perfetto |

#[cfg(feature = "gdb")]
mod gdb;
#[cfg(feature = "jitdump")]
mod jitdump;
#[cfg(any(feature = "gdb", feature = "jitdump"))]
mod lock;
#[cfg(feature = "trace")]
mod trace;

#[cfg(feature = "gdb")]
pub use gdb::GdbJit;
#[cfg(feature = "jitdump")]
pub use jitdump::JitDump;
#[cfg(feature = "trace")]
pub use trace::Trace;
