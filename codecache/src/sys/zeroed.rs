//! Memory for tables, which starts as zeros and can go back to the system in part.

use super::native::{discard_pages, page_size};
use memmap2::{MmapMut, MmapRaw};
use std::alloc::{Layout, handle_alloc_error};
use std::mem::MaybeUninit;
use std::ops::Range;

/// Room for some `T`s, none of which it drops.
pub(crate) enum Zeroed<T> {
    Heap(Vec<MaybeUninit<T>>),
    /// It takes memory only where it is written, and its pages can be [discarded](discard).
    Mapped(MmapRaw),
}

impl<T> Zeroed<T> {
    pub(crate) fn on_the_heap(len: usize) -> Self {
        Self::Heap(Box::new_zeroed_slice(len).into())
    }

    /// It fails as the heap does.
    pub(crate) fn mapped(len: usize) -> Self {
        let layout = Layout::array::<T>(len).expect("a table is smaller than the address space");
        let map = MmapMut::map_anon(layout.size());
        Self::Mapped(map.unwrap_or_else(|_| handle_alloc_error(layout)).into())
    }

    pub(crate) fn as_mut_ptr(&mut self) -> *mut T {
        match self {
            Self::Heap(rows) => rows.as_mut_ptr().cast(),
            Self::Mapped(map) => map.as_mut_ptr().cast(),
        }
    }
}

/// Gives back the whole pages among `rows`. Each can be read throughout, and until it is next written reads as it did or
/// as zeros.
///
/// # Safety
/// They lie in an anonymous mapping of the caller's, which has no use for what they hold.
pub(crate) unsafe fn discard<T>(rows: Range<*const T>) {
    let page = page_size();
    let (start, end) = (rows.start.addr().next_multiple_of(page), rows.end.addr() / page * page);
    if start < end {
        // SAFETY: the pages lie among those rows.
        unsafe { discard_pages(rows.start.with_addr(start).cast_mut().cast(), end - start) };
    }
}
