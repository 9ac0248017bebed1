//! `CacheModule` and the tools, through real compiled code.

#![cfg_attr(windows, allow(dead_code, unused_imports))]
#![allow(clippy::result_large_err, reason = "`Module` dictates the error type")]

mod checking;
mod deoptimisation;
mod direct_calls;
mod exits;
mod guards;
mod jit_module;
mod lifetimes;
mod other_threads;
mod polls;
mod tools;
mod world;
