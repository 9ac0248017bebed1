//! Every call that the command makes to the operating system, other than through portable `std`.

mod allocator;

pub(crate) use allocator::fit_address_space;
