//! A small virtual machine that recompiles and frees its code while green threads are parked in it.
//!
//! ```
//! use exuvia::{Options, Program, Vm};
//!
//! let source = r#"
//!     fn square(out, n) { send(out, n * n); }
//!     fn main(n) {
//!         let out = chan(0);
//!         spawn square(out, n);
//!         print(n, "squared is", recv(out));
//!     }
//! "#;
//! let vm = Vm::new(Program::parse("square.exu", source)?, Options::default())?;
//! let mut output = Vec::new();
//! vm.run(&[12], &mut output)?;
//! assert_eq!(output, b"12 squared is 144\n");
//! assert_eq!(vm.stats().tasks_spawned, 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Several VMs can live in one process. Dropping one leaves no thread or mapping behind.

// Lowest first: `sys`, `limits`, `report`, `program`, `front`, `runtime`, `jit`, `inspect`, `host`.
// Each imports only from those before it.
mod front;
mod host;
mod inspect;
mod jit;
pub mod limits;
mod program;
mod report;
mod runtime;
mod sys;

pub use codecache::tools::{JitDump, Trace};
pub use front::{Program, SourceError};
pub use host::{Options, Reclaim, Reload, Vm};
pub use inspect::{Profile, ProfileFormat, Stats};
pub use report::{Dump, Error, GuestBacktrace, GuestFrame, RuntimeError, dump};
pub use runtime::Jit;
pub use sys::available_memory;
