//! Makes a failed allocation an error with exit status 1, where Rust would abort. The VM watches
//! its memory, but under `ulimit -v` one large request can fail between two looks.

use std::alloc::{GlobalAlloc, Layout, System};

#[global_allocator]
static ALLOCATOR: ExitWhenFull = ExitWhenFull;

struct ExitWhenFull;

/// glibc reserves 64 MiB of address space for each thread that allocates. Under `ulimit -v` the
/// stacks need that room, so the threads share one arena.
pub(crate) fn fit_address_space() {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: `limit` is valid for the write. If the call fails, it stays unlimited.
    unsafe { libc::getrlimit(libc::RLIMIT_AS, &raw mut limit) };
    #[cfg(target_env = "gnu")]
    if limit.rlim_cur != libc::RLIM_INFINITY {
        // SAFETY: `mallopt` has no preconditions.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }
}

#[inline]
fn or_exit(memory: *mut u8) -> *mut u8 {
    const MESSAGE: &str = "error: out of memory: an allocation failed at the process's limit\n";
    if memory.is_null() {
        // SAFETY: the message is valid for the read. Neither call allocates or takes a lock.
        unsafe {
            libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
            libc::_exit(1);
        }
    }
    memory
}

// SAFETY: each method is `System`'s, under the same contract.
unsafe impl GlobalAlloc for ExitWhenFull {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `GlobalAlloc` is never asked for zero bytes.
        or_exit(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `GlobalAlloc` is never asked for zero bytes.
        or_exit(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: `System` gave `memory` with this layout, and `GlobalAlloc` bounds `size`.
        or_exit(unsafe { System.realloc(memory, layout, size) })
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: `System` gave `memory` with this layout, as it gives all of ours.
        unsafe { System.dealloc(memory, layout) }
    }
}
