//! Windows. `linux` says what each item is for.
//!
//! A stack is laid out as a thread's is, so the system grows it, and reports its overflow, in the same way:
//!
//! ```text
//! | never used | room for the last guard | reserved | guard | committed |
//!              ^ DeallocationStack       ^ the extent's start ^ StackLimit
//! ```

mod frames;
mod switch;

use std::ops::Range;
use std::{io, mem, ptr};

use corosensei::stack::StackTebFields;
use stackwalk::internal::keeping_errno;
use windows_sys::Win32::Foundation::{GetLastError, SetLastError};
use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEM_DECOMMIT, MEM_RELEASE, MEM_RESERVE, MEM_RESET, MEMORY_BASIC_INFORMATION,
    PAGE_GUARD, PAGE_READWRITE, VirtualAlloc, VirtualFree, VirtualQuery, VirtualUnlock,
};
use windows_sys::Win32::System::ProcessStatus::{K32GetPerformanceInfo, PERFORMANCE_INFORMATION};

pub(crate) use self::frames::for_each_frame;
pub(crate) use self::switch::{Context, Link};
use super::GRANULE;
use crate::error::{Error, Result};

pub(crate) const IS_MODEL: bool = false;

const PAGE: usize = 4096;
/// What the handler of an overflow is left. It is what Rust's own threads ask for.
const GUARANTEE: usize = 5 * PAGE;
const GUARD: usize = GUARANTEE + 2 * PAGE;
/// What a stack has before it has grown.
const FIRST_COMMIT: usize = 2 * PAGE;

struct Reservation(Range<usize>);

impl Reservation {
    fn new(size: usize, kind: u32) -> io::Result<Self> {
        allocate(0..size, kind, PAGE_READWRITE).map(|start| Self(start..start + size))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: it is ours, and its owner has finished with it.
        unsafe { VirtualFree(ptr::with_exposed_provenance_mut(self.0.start), 0, MEM_RELEASE) };
    }
}

/// `pages` are the caller's, or begin at zero to let the system choose. Only a reset loses their bytes.
fn allocate(pages: Range<usize>, kind: u32, protection: u32) -> io::Result<usize> {
    // SAFETY: it touches no memory that anything else owns.
    let start = unsafe {
        VirtualAlloc(ptr::with_exposed_provenance(pages.start), pages.len(), kind, protection)
    };
    if start.is_null() { Err(io::Error::last_os_error()) } else { Ok(start.expose_provenance()) }
}

/// The first address from `low` that is committed and no guard. One lies above it.
fn stack_limit(mut low: usize) -> usize {
    loop {
        // SAFETY: all zeros is valid for it, and the call only fills it in.
        let pages = unsafe {
            let mut pages: MEMORY_BASIC_INFORMATION = mem::zeroed();
            VirtualQuery(ptr::without_provenance(low), &mut pages, size_of_val(&pages));
            pages
        };
        if pages.State == MEM_COMMIT && pages.Protect & PAGE_GUARD == 0 || pages.RegionSize == 0 {
            return low;
        }
        low += pages.RegionSize;
    }
}

/// What a thread's information block must say while it runs on part of a [`GuardedStack`], from its start.
fn teb_fields(part: Range<usize>) -> StackTebFields {
    StackTebFields {
        StackBase: part.end,
        StackLimit: stack_limit(part.start),
        DeallocationStack: part.start - GUARD - PAGE,
        GuaranteedStackBytes: GUARANTEE,
    }
}

pub(crate) struct GuardedStack {
    memory: Reservation,
    is_whole: bool,
}

impl GuardedStack {
    pub(crate) fn map(size: usize) -> Result<Self> {
        let memory = Reservation::new(GRANULE + size, MEM_RESERVE).map_err(stack_refused)?;
        let stack = Self { memory, is_whole: false };
        stack.commit_from(stack.extent().end - FIRST_COMMIT).map(|()| stack)
    }

    pub(crate) fn extent(&self) -> Range<usize> {
        self.memory.0.start + GRANULE..self.memory.0.end
    }

    pub(crate) fn commit_all(&mut self) -> Result<()> {
        self.is_whole = true;
        self.commit_from(self.extent().start)
    }

    fn commit_from(&self, limit: usize) -> Result<()> {
        allocate(limit..self.extent().end, MEM_COMMIT, PAGE_READWRITE)
            .and_then(|_| allocate(limit - GUARD..limit, MEM_COMMIT, PAGE_READWRITE | PAGE_GUARD))
            .map(drop)
            .map_err(stack_refused)
    }

    /// # Safety
    /// As on Linux.
    pub(crate) unsafe fn has_grown_past(&self, end: usize) -> bool {
        if !self.is_whole {
            return stack_limit(self.extent().start) < end;
        }
        // SAFETY: the page is committed, and nobody writes to it now.
        unsafe { *ptr::with_exposed_provenance::<[u8; PAGE]>(end - PAGE) != [0; PAGE] }
    }

    /// Never: a parked fiber has noted where its guard is, so that must stay.
    ///
    /// # Safety
    /// As on Linux.
    pub(crate) unsafe fn seems_grown_past(&self, _end: usize, _sp: usize) -> bool {
        false
    }

    /// # Safety
    /// No frame has an address below `end`, and there is none at all unless the stack is whole.
    pub(crate) unsafe fn release_below(&self, end: usize) {
        if self.is_whole {
            // SAFETY: the pages are ours, and dead. A reset would not clear the one that shows growth.
            return unsafe {
                release_pages(self.extent().start..end - PAGE);
                ptr::with_exposed_provenance_mut::<u8>(end - PAGE).write_bytes(0, PAGE);
            };
        }
        let (start, limit) = (self.memory.0.start, end.min(self.extent().end - FIRST_COMMIT));
        // The new guard first: if that fails, the stack stays as it was.
        if self.commit_from(limit).is_ok() {
            // SAFETY: the pages are ours, and dead.
            unsafe {
                VirtualFree(
                    ptr::with_exposed_provenance_mut(start),
                    limit - GUARD - start,
                    MEM_DECOMMIT,
                )
            };
        }
    }

    /// # Safety
    /// As on Linux.
    pub(crate) unsafe fn release_for_good(&self, sp: usize) {
        let start = self.memory.0.start;
        let len = sp - sp % PAGE - start;
        // SAFETY: the pages are ours, and dead.
        unsafe { VirtualFree(ptr::with_exposed_provenance_mut(start), len, MEM_DECOMMIT) };
    }
}

fn stack_refused(cause: io::Error) -> Error {
    Error::StackRefused { call: "VirtualAlloc", cause, limits: name_mapping_limits() }
}

pub(crate) struct Chunk(Reservation);

impl Chunk {
    pub(crate) fn map(size: usize) -> Result<Self> {
        let refused = |cause| Error::OutOfMemory {
            call: "VirtualAlloc",
            cause,
            limits: name_mapping_limits(),
        };
        Reservation::new(size, MEM_RESERVE | MEM_COMMIT).map(Self).map_err(refused)
    }

    pub(crate) fn start(&self) -> usize {
        self.0.0.start
    }

    /// Large pages need a privilege, and cannot be given back one by one.
    pub(crate) fn prefer_huge_pages(&self, _pages: Range<usize>) {}
}

/// They stay committed, with any content.
///
/// # Safety
/// The pages are the caller's, and their content is dead.
pub(crate) unsafe fn release_pages(pages: Range<usize>) {
    if allocate(pages.clone(), MEM_RESET, PAGE_READWRITE).is_ok() {
        // SAFETY: for pages that are not locked, it reports that, and takes them out of the working set.
        keeping_errno(|| unsafe {
            VirtualUnlock(ptr::with_exposed_provenance(pages.start), pages.len())
        });
    }
}

pub(crate) fn mapping_limit() -> usize {
    usize::MAX
}

pub(crate) fn name_mapping_limits() -> &'static str {
    "the commit limit"
}

/// Not `GlobalMemoryStatusEx`: Wine's gives zero to a thread that races with the first call.
pub(crate) fn physical_memory() -> Option<usize> {
    let mut info = PERFORMANCE_INFORMATION::default();
    // SAFETY: it only fills in as much as the length says.
    let known = unsafe { K32GetPerformanceInfo(&mut info, size_of_val(&info) as u32) } != 0;
    known.then_some(info.PhysicalTotal * info.PageSize)
}

/// A minidump holds only the used part of each stack anyway.
pub(super) fn trim_core_dump() {}

/// The thread's last error.
pub(crate) struct Errno;

impl Errno {
    pub(crate) fn of_this_thread() -> Self {
        Self
    }

    #[inline]
    pub(crate) fn get(&self) -> i32 {
        // SAFETY: it has no preconditions.
        unsafe { GetLastError() }.cast_signed()
    }

    #[inline]
    pub(crate) fn set(&self, value: i32) {
        // SAFETY: it has no preconditions.
        unsafe { SetLastError(value.cast_unsigned()) }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    #[test]
    fn threads_that_ask_at_once_all_learn_the_size_of_memory() {
        const THREADS: usize = 16;
        let start = Barrier::new(THREADS);
        let ask = || {
            start.wait();
            physical_memory()
        };
        let sizes = thread::scope(|scope| {
            [(); THREADS].map(|()| scope.spawn(ask)).map(|thread| thread.join().unwrap())
        });
        assert!(sizes[0] >= Some(64 << 20), "{sizes:?}");
        assert_eq!(sizes, [sizes[0]; THREADS]);
    }
}
