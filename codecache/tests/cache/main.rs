//! The cache as an embedder with its own threads and coroutines uses it, with real machine code.

#![cfg_attr(windows, allow(dead_code, unused_imports))]

mod attaching;
mod background;
mod bounded;
mod busy_hosts;
mod callbacks;
mod calls;
mod carriers;
mod cells;
mod data;
mod direct_calls;
mod endings;
mod eviction;
#[cfg(unix)]
mod failures;
mod foreign_fibers;
#[cfg(unix)]
mod fork;
mod graphs;
mod hooks;
mod idle_tasks;
mod invalidation;
mod lifetimes;
#[cfg(unix)]
mod manners;
mod memory;
mod patching;
mod references;
mod rewriting;
mod roots;
mod sharing;
mod signatures;
mod slices;
mod summaries;
mod support;
#[cfg(unix)]
mod unwinder;
#[cfg(windows)]
mod windows;
