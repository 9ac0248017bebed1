//! The cache as an allocator, under threads and fibers that tell it nothing.
//!
//! A cycle reads every thread of the process, so each test has a process to itself.

#![cfg(not(loom))]

mod basics;
mod fibers;
#[cfg(unix)]
mod masks;
#[cfg(unix)]
mod processes;
mod stacks;
mod stress;
mod support;
mod threads;
