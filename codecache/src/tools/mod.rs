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

#[cfg(all(feature = "gdb", target_os = "linux"))]
mod gdb;
#[cfg(all(feature = "jitdump", target_os = "linux"))]
mod jitdump;
#[cfg(all(any(feature = "gdb", feature = "jitdump"), target_os = "linux"))]
mod lock;
#[cfg(feature = "trace")]
mod trace;

#[cfg(all(feature = "gdb", target_os = "linux"))]
pub use gdb::GdbJit;
#[cfg(all(feature = "jitdump", target_os = "linux"))]
pub use jitdump::JitDump;
#[cfg(feature = "trace")]
pub use trace::Trace;
