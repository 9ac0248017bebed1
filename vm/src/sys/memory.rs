//! How much memory the process has, and may have.

use std::fs;
use std::path::Path;

/// The bytes of memory that this process can use: the machine's, or its control group's if fewer.
pub fn available_memory() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    let physical = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) } as usize;
    let groups = fs::read_to_string("/proc/thread-self/cgroup").unwrap_or_default();
    let limits = groups.lines().flat_map(|line| {
        let (root, file, group) = match line.split_once(":memory:") {
            Some((_, group)) => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            None => ("/sys/fs/cgroup", "memory.max", line.strip_prefix("0::").unwrap_or_default()),
        };
        Path::new(group).ancestors().filter_map(move |group| {
            let limit = fs::read_to_string(format!("{root}{}/{file}", group.display())).ok()?;
            limit.trim().parse().ok()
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
    soft_limit(libc::RLIMIT_AS as _)
}

/// The limit that `ulimit -d` sets, on private writable mappings: the heap and every stack.
pub(crate) fn data_limit() -> Option<usize> {
    soft_limit(libc::RLIMIT_DATA as _)
}

fn soft_limit(resource: u8) -> Option<usize> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: `limit` is valid for the write. If the call fails, it stays unlimited.
    unsafe { libc::getrlimit(resource.into(), &raw mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur as usize)
}

/// In bytes.
pub(crate) struct MemoryInUse {
    pub(crate) mapped: usize,
    /// With the page tables.
    pub(crate) resident: usize,
    /// What counts against [`data_limit`], and the first thread's stack.
    pub(crate) data: usize,
}

/// Without `/proc`, all are 0.
pub(crate) fn memory_in_use() -> MemoryInUse {
    // `/proc/self` has no sizes once the main thread has exited.
    let status = fs::read("/proc/thread-self/status").unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let bytes = |name: &str| {
        let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_suffix("kB"));
        value.and_then(|kibibytes| kibibytes.trim().parse::<usize>().ok()).unwrap_or(0) << 10
    };
    MemoryInUse {
        mapped: bytes("VmSize:"),
        resident: bytes("VmRSS:") + bytes("VmPTE:"),
        data: bytes("VmData:") + bytes("VmStk:"),
    }
}
