//! Makes a failed allocation an error with exit status 1, where Rust would abort. The VM watches
//! its memory, but under `ulimit -v` or `-d` one large request can fail between two looks.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::IoSlice;

use super::memory_limits;

#[global_allocator]
static ALLOCATOR: ExitWhenFull = ExitWhenFull;

struct ExitWhenFull;

#[inline]
fn or_exit(memory: *mut u8) -> *mut u8 {
    if memory.is_null() { exit() } else { memory }
}

#[cold]
fn exit() -> ! {
    const MESSAGE: &str = "error: out of memory: an allocation failed at the process's limit";
    let parts = [MESSAGE, memory_limits(), "\n"].map(|part| IoSlice::new(part.as_bytes()));
    // SAFETY: an `IoSlice` is an `iovec`, valid for the read. Neither call allocates or takes a lock.
    unsafe {
        libc::writev(libc::STDERR_FILENO, parts.as_ptr().cast(), parts.len() as _);
        libc::_exit(1)
    }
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
