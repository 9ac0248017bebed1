//! The limits that the launcher has set.

pub(super) fn soft_limit(resource: u8) -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: `limit` is valid for the write. If the call fails, it stays unlimited.
    unsafe { libc::getrlimit(resource.into(), &raw mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
}

/// `ulimit -f`, in bytes.
pub(crate) fn file_size_limit() -> Option<u64> {
    soft_limit(libc::RLIMIT_FSIZE as _)
}

/// Makes a write past `ulimit -f` fail, where by default it would kill the process.
pub(crate) fn survive_file_size_limit() {
    // SAFETY: ignoring a signal has no preconditions.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}

/// glibc reserves 64 MiB of address space for each thread that allocates. Under `ulimit -v` the
/// stacks need that room, so the threads share one arena.
pub(crate) fn fit_address_space() {
    #[cfg(target_env = "gnu")]
    if soft_limit(libc::RLIMIT_AS as _).is_some() {
        // SAFETY: `mallopt` has no preconditions.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }
}

/// The end of a message, which names the limits on memory that are set. It does not allocate.
pub(crate) fn memory_limits() -> &'static str {
    match [libc::RLIMIT_AS, libc::RLIMIT_DATA].map(|resource| soft_limit(resource as _).is_some()) {
        [false, false] => "",
        [true, false] => "; the address space is limited (ulimit -v)",
        [false, true] => "; there is a data limit (ulimit -d)",
        [true, true] => "; the address space and the data are limited (ulimit -v, ulimit -d)",
    }
}
