//! `CacheModule` and the tools, through real compiled code.

#![cfg_attr(windows, allow(dead_code, unused_imports))]
#![allow(clippy::result_large_err, reason = "`Module` dictates the error type")]

mod guards;
mod jit_module;
mod lifetimes;
mod tools;
mod world;
