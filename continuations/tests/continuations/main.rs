//! Tests of the crate through its public API.

mod channels;
mod fairness;
mod lifecycle;
mod resources;
mod standalone;
mod support;
mod tasks;
mod unwinding;
mod walking;
