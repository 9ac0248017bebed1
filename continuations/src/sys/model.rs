//! The heap in place of the system: a loom model runs many thousands of times, and stays shallow.

#[path = "linux/frames.rs"]
mod frames;
#[path = "linux/switch/mod.rs"]
mod switch;

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ops::Range;

pub(crate) use self::frames::for_each_frame;
pub(crate) use self::switch::{Context, Link};

pub(crate) const IS_MODEL: bool = true;

pub(crate) struct Chunk(Box<[MaybeUninit<UnsafeCell<u128>>]>);
pub(crate) type GuardedStack = Chunk;

// SAFETY: this type never touches the bytes.
unsafe impl Sync for Chunk {}

impl Chunk {
    pub(crate) fn map(size: usize) -> crate::error::Result<Self> {
        Ok(Self(Box::new_zeroed_slice(size / size_of::<u128>())))
    }

    pub(crate) fn start(&self) -> usize {
        self.0.as_ptr().expose_provenance()
    }

    pub(crate) fn extent(&self) -> Range<usize> {
        self.start()..self.start() + size_of_val(&*self.0)
    }

    pub(crate) fn prefer_huge_pages(&self, _pages: Range<usize>) {}

    pub(crate) fn commit_all(&mut self) -> crate::error::Result<()> {
        Ok(())
    }

    pub(crate) unsafe fn has_grown_past(&self, _end: usize) -> bool {
        false
    }

    pub(crate) unsafe fn seems_grown_past(&self, _end: usize, _sp: usize) -> bool {
        false
    }

    pub(crate) unsafe fn release_below(&self, _end: usize) {}

    pub(crate) unsafe fn release_for_good(&self, _sp: usize) {}
}

pub(crate) unsafe fn release_pages(_pages: Range<usize>) {}

pub(crate) fn mapping_limit() -> usize {
    usize::MAX
}

pub(crate) fn name_mapping_limits() -> &'static str {
    "the heap"
}

pub(crate) fn physical_memory() -> Option<usize> {
    None
}

pub(super) fn trim_core_dump() {}

pub(crate) struct Errno;

impl Errno {
    pub(crate) fn of_this_thread() -> Self {
        Self
    }

    pub(crate) fn get(&self) -> i32 {
        0
    }

    pub(crate) fn set(&self, _value: i32) {}
}
