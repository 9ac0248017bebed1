//! Stacks, dedicated or compact, and the fibers that run on them.

pub(crate) mod compact;
pub(crate) mod fiber;
pub(crate) mod memory;
pub(crate) mod pool;
pub(crate) mod slab;
