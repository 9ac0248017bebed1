//! The limits on the process's memory, and errors that name them.

use std::fmt::Display;

use crate::report::Error;
use crate::sys::{address_space_limit, data_limit, memory_in_use};

/// What the program may allocate between two checks, and the VM needs to report the error.
const MARGIN: usize = 48 << 20;

/// Gives a runaway program an error, before the kernel or a failed allocation ends it without one.
pub(super) fn check(max_resident: Option<usize>) -> Result<(), Error> {
    let used = memory_in_use();
    let (what, limit, setting) = match (max_resident, address_space_limit(), data_limit()) {
        (Some(limit), ..) if used.resident > limit => ("memory", limit, ""),
        (_, Some(limit), _) if used.mapped + MARGIN > limit => {
            ("address space", limit, " (ulimit -v)")
        }
        // A small program fits in a data limit that is less than the whole margin.
        (.., Some(limit)) if used.data + MARGIN.min(limit / 16) > limit => {
            ("data", limit, " (ulimit -d)")
        }
        _ => return Ok(()),
    };
    Err(Error::OutOfMemory(format!("reached the {what} limit of {} MiB{setting}", limit >> 20)))
}

/// For a thread that did not start. The system gives one code for every cause, so this adds the limits
/// that the thread's stack counts against.
pub(super) fn thread_refused(
    error: impl Into<Box<dyn std::error::Error + Send + Sync>> + Display,
) -> Error {
    let limits = [("address space", 'v', address_space_limit()), ("data", 'd', data_limit())];
    let name = |(what, option, limit): (_, _, Option<usize>)| {
        Some(format!("; the {what} limit is {} MiB (ulimit -{option})", limit? >> 20))
    };
    let named: String = limits.into_iter().filter_map(name).collect();
    if named.is_empty() { Error::system(error) } else { Error::system(format!("{error}{named}")) }
}
