//! Walks every stack of a runtime with green threads, each exactly once, while they run.

#[cfg(not(loom))]
pub mod signal;
