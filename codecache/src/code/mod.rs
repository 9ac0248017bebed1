//! The handles through which an embedder installs, calls and keeps code.

mod address;
mod cache;
mod entry;
mod function;
mod held;
mod invoke;
mod pin;
mod publish;
mod region;

pub use address::Address;
pub use cache::CodeCache;
pub use entry::{Entry, EntryCell};
pub use function::{Function, Untyped};
pub use held::Held;
pub use pin::Pin;
pub use publish::Batch;
pub use region::Region;
