//! How much memory the process has and may have, so that a runaway program ends with an error
//! before the kernel or a failed allocation ends it without one.

use std::fs;
use std::path::Path;

use crate::report::Error;

/// What the program may allocate between two checks, and the VM needs to report the error.
const ADDRESS_SPACE_MARGIN: usize = 48 << 20;

/// The bytes of memory that this process can use: the machine's, or its control group's if fewer.
pub fn available_memory() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    let physical = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) } as usize;
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limits = groups.lines().flat_map(|line| {
        let (root, file, group) = match line.split_once(":memory:") {
            Some((_, group)) => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            None => ("/sys/fs/cgroup", "memory.max", line.strip_prefix("0::").unwrap_or_default()),
        };
        Path::new(group).ancestors().filter_map(move |group| {
            fs::read_to_string(format!("{root}{}/{file}", group.display()))
                .ok()?
                .trim()
                .parse()
                .ok()
        })
    });
    limits.fold(physical.saturating_mul(page_size()), usize::min)
}

fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The limit that `ulimit -v` sets.
pub(crate) fn address_space_limit() -> Option<usize> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: `limit` is valid for the write. If the call fails, it stays unlimited.
    unsafe { libc::getrlimit(libc::RLIMIT_AS, &raw mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur as usize)
}

/// Fails if more than `max_resident` bytes are resident, or the address space is nearly full.
/// Without `/proc` it cannot tell, and passes.
pub(crate) fn check(max_resident: Option<usize>) -> Result<(), Error> {
    let statm = fs::read_to_string("/proc/self/statm").unwrap_or_default();
    let mut bytes = statm.split(' ').map(|pages| pages.parse().unwrap_or(0) * page_size());
    let (mapped, resident) = (bytes.next().unwrap_or(0), bytes.next().unwrap_or(0));
    let reached = |what, limit: usize| {
        Err(Error::OutOfMemory(format!("reached the {what} limit of {} MiB", limit >> 20)))
    };
    match (max_resident, address_space_limit()) {
        (Some(limit), _) if resident > limit => reached("memory", limit),
        (_, Some(limit)) if mapped + ADDRESS_SPACE_MARGIN > limit => {
            reached("address space", limit)
        }
        _ => Ok(()),
    }
}
