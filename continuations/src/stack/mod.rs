//! Stacks, dedicated or compact, and the fibers that run on them.

pub(crate) mod compact;
mod fiber;
mod mappings;
mod memory;
mod pool;
pub(crate) mod slab;

pub(crate) use self::fiber::{
    ControlBlock, Disposal, Exit, Fiber, OnDrop, Order, Switch, is_panicking,
};
pub(crate) use self::memory::StackMemory;
pub(crate) use self::pool::DedicatedStack;
pub use self::pool::{PoolStats, StackConfig, StackPool};
