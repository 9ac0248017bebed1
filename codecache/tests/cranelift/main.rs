//! `CacheModule` and the tools, through real compiled code.

mod heap;
mod jit_module;
mod lifetimes;
mod tools;
mod world;
