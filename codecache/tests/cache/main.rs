//! The cache as an embedder with its own threads and coroutines uses it, with real machine code.

mod bounded;
mod callbacks;
mod carriers;
mod cells;
mod direct_calls;
mod failures;
mod lifetimes;
mod memory;
mod slices;
mod support;
mod unwinder;
