//! The library's side of `exuvia_inline.h`.
//!
//! Programs are compiled with what that header knows: the structs here, the form of a handle, the first fields of a
//! call's record, and the hash of a loaded address. If any of those changes, so must [`LAYOUT`], there and here. An
//! older program then always calls the library.

use crate::api::exuvia_entry;
use crate::handle;
use codecache::Entry;
use stackwalk::internal::ThreadLayout;

const LAYOUT: u32 = 1;

#[repr(C)]
pub struct exuvia_inline_thread {
    thread: ThreadLayout,
    route_offset: usize,
    chunks: *const (),
    no_body: usize,
}

const _: () = assert!(size_of::<exuvia_inline_thread>() == 56);

/// # Safety
/// With our layout, `thread` is a thread-local of the caller's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_inline_prepare(thread: *mut exuvia_inline_thread, layout: u32) {
    if layout == LAYOUT {
        let prepared = exuvia_inline_thread {
            thread: ThreadLayout::of_caller(),
            route_offset: exuvia_entry::ROUTE_OFFSET,
            chunks: handle::chunks(),
            no_body: Entry::no_body().0,
        };
        // SAFETY: the caller vouches for it.
        unsafe { thread.write(prepared) };
    }
}
