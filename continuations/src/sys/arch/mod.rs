//! What differs between processors, and is the same on every operating system.

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod imp;

pub(crate) use self::imp::{Callee, FloatControl};
