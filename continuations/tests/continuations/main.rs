//! Tests of the crate through its public API.

#![cfg_attr(windows, allow(dead_code, unused_imports))]

mod channels;
mod fairness;
mod homes;
mod lifecycle;
mod resources;
mod standalone;
mod support;
mod tasks;
mod unwinding;
mod walking;
#[cfg(windows)]
mod windows;
