//! The cache as an allocator, under threads and fibers that tell it nothing.
//!
//! A cycle reads every thread of the process, so each test has a process to itself.

#![cfg(not(loom))]

mod basics;
mod fibers;
mod foreign;
#[cfg(unix)]
mod handlers;
#[cfg(unix)]
mod masks;
#[cfg(unix)]
mod neighbours;
mod other_jits;
#[cfg(unix)]
mod own_stacks;
mod owned;
#[cfg(unix)]
mod processes;
mod stacks;
mod stress;
mod support;
mod threads;
