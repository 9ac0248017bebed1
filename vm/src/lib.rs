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

mod arch;
mod backtrace;
mod bytecode;
mod carriers;
pub mod dump;
mod ending;
mod error;
mod frames;
mod front;
mod functions;
mod inspection;
mod interpreter;
mod jit;
pub mod limits;
mod machine;
mod memory;
mod options;
mod pauses;
mod profile;
mod reload;
mod runtime;
mod setup;
mod stats;
mod threads;
mod verify;
mod vm;

pub use backtrace::GuestBacktrace;
pub use codecache::tools::{JitDump, Trace};
pub use dump::Dump;
pub use error::{Error, RuntimeError};
pub use frames::GuestFrame;
pub use front::{Program, SourceError};
pub use memory::available_memory;
pub use options::{Jit, Options, Reclaim};
pub use profile::{Profile, ProfileFormat};
pub use reload::Reload;
pub use stats::Stats;
pub use vm::Vm;
