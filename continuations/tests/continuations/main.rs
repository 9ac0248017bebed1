//! Tests of the crate through its public API.

#![cfg_attr(windows, allow(dead_code, unused_imports))]

mod channels;
mod dropping;
mod fairness;
mod floats;
mod homes;
#[cfg(unix)]
mod host_process;
mod lifecycle;
#[cfg(all(unix, target_arch = "x86_64"))]
mod profilers;
mod resources;
mod standalone;
mod support;
mod tasks;
mod unwinding;
mod walking;
#[cfg(windows)]
mod windows;
