//! What can go wrong.

use crate::body::BodyId;
use crate::config::Config;
use std::io;

/// Why an operation on the cache failed. The cache is usable after any of these but `Forked`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no room, even after reclaiming and evicting.
    #[error("the code cache is full: no room for {requested} bytes among its {capacity}")]
    #[non_exhaustive]
    Full {
        /// The length asked for.
        requested: usize,
        /// The cache's capacity.
        capacity: usize,
    },

    /// [`Config::capacity`] is out of range.
    #[error(
        "a code cache of {0} bytes is out of range: the limits are {min} KiB and {max} GiB",
        min = Config::MIN_CAPACITY >> 10,
        max = Config::MAX_CAPACITY >> 30
    )]
    Capacity(usize),

    /// The alignment asked for is not a power of two, or is larger than 4096.
    #[error("cannot align code to {0} bytes: use a power of two up to 4096")]
    Alignment(usize),

    /// The body has been freed, or is being freed.
    #[error("{0} has been freed")]
    Freed(BodyId),

    /// The body is still being written.
    #[error("{0} has not been published")]
    Unpublished(BodyId),

    /// The cache belongs to this process's parent. A forked child has none of its code, unless it is
    /// [inheritable](Config::inheritable). Even then it cannot publish a region that the parent reserved.
    #[error("this code cache or region was made before a fork, and belongs to the parent process")]
    Forked,

    /// A thread or stack could not be registered, or a carrier could not be reached. In the second
    /// case the cycle freed nothing.
    #[error(transparent)]
    Registry(#[from] stackwalk::Error),

    /// A system call failed.
    #[error("{call} failed: {cause}")]
    #[non_exhaustive]
    Os {
        /// The name of the call.
        call: &'static str,
        /// What it reported.
        cause: io::Error,
    },
}

impl Error {
    /// For `map_err`: names the call that failed.
    pub(crate) fn os(call: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Os { call, cause }
    }

    /// Adds to the cause of a failed call.
    pub(crate) fn and(self, more: std::fmt::Arguments<'_>) -> Self {
        let Self::Os { call, cause } = self else { return self };
        Self::Os { call, cause: io::Error::new(cause.kind(), format!("{cause}; {more}")) }
    }
}
