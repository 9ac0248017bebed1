//! Counts the heap bytes that each test thread holds.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

/// Make it the `#[global_allocator]`.
pub struct CountingAllocator;

thread_local! {
    static HELD: Cell<isize> = const { Cell::new(0) };
}

impl CountingAllocator {
    /// The bytes that this thread has allocated, less those that it has freed.
    pub fn held(&self) -> isize {
        HELD.get()
    }
}

// SAFETY: it leaves the work to `System`.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD.set(HELD.get() + layout.size() as isize);
        // SAFETY: the contract is the caller's.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        HELD.set(HELD.get() - layout.size() as isize);
        // SAFETY: the contract is the caller's.
        unsafe { System.dealloc(start, layout) }
    }
}
