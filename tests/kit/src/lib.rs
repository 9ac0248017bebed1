//! What the tests of several crates share.

mod green;
mod heap;
pub mod seccomp;

pub use green::Green;
pub use heap::CountingAllocator;

/// The size of a page of memory.
pub fn page_size() -> usize {
    // SAFETY: it only reads a constant of the process.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}
