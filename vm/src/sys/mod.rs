//! Every call that the library makes to the operating system, other than through `std`.

mod memory;
mod signals;

pub use memory::available_memory;
pub(crate) use memory::{address_space_limit, data_limit, memory_in_use};
pub(crate) use signals::unblock_signal;
