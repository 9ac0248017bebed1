//! Executable memory that is never writable where it is executable (rule 14): two views of one section.
//!
//! A page is committed when an extent first takes it. A section's pages cannot be decommitted, so an empty one is
//! *reset*: the system takes back its memory and never writes it out, but goes on counting it as committed.

use super::{check, unsupported};
use crate::config::Config;
use crate::error::Error;
use crate::stats::{Backing, Coherence};
use crate::sys::Fetched;
use memmap2::{MmapMut, MmapRaw};
use stackwalk::CodeAddr;
use std::ffi::c_void;
use std::ops::Range;
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use windows_sys::Win32::Foundation::INVALID_HANDLE_VALUE;
use windows_sys::Win32::System::Diagnostics::Debug::FlushInstructionCache;
use windows_sys::Win32::System::Memory::{
    CreateFileMappingW, FILE_MAP, FILE_MAP_EXECUTE, FILE_MAP_READ, FILE_MAP_WRITE, MEM_COMMIT,
    MEM_RESET, MEMORY_MAPPED_VIEW_ADDRESS, MapViewOfFileEx, PAGE_EXECUTE_READ,
    PAGE_EXECUTE_READWRITE, PAGE_READWRITE, SEC_RESERVE, UnmapViewOfFile, VirtualAlloc,
    VirtualUnlock,
};
use windows_sys::Win32::System::Threading::{FlushProcessWriteBuffers, GetCurrentProcess};

const PAGE: usize = 4096;

struct View(usize);

impl View {
    fn of(section: &OwnedHandle, access: FILE_MAP, hint: usize) -> Result<Self, Error> {
        // SAFETY: it fails if any of the addresses is in use, and for zero it chooses them.
        let map = |at| unsafe {
            MapViewOfFileEx(section.as_raw_handle(), access, 0, 0, 0, ptr::without_provenance(at))
                .Value
        };
        let start = Some(map(hint)).filter(|it| !it.is_null()).unwrap_or_else(|| map(0));
        check("MapViewOfFileEx", !start.is_null()).map(|()| Self(start.expose_provenance()))
    }

    fn at(&self, offset: usize) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.0 + offset)
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: the view is ours, and the cache has gone.
        unsafe { UnmapViewOfFile(MEMORY_MAPPED_VIEW_ADDRESS { Value: self.at(0) }) };
    }
}

pub(crate) struct CodeMemory {
    executable: View,
    writable: View,
    /// For each page: whether it is committed, and has not been reset since.
    is_ready: Box<[AtomicBool]>,
}

pub(crate) type Snapshot<'a> = &'a std::convert::Infallible;

impl CodeMemory {
    pub(crate) fn new(len: usize, hint: usize, config: &Config) -> Result<Self, Error> {
        if config.debuggable {
            let why = "on Windows a breakpoint would make a private copy of its page, which later code would not reach";
            return Err(unsupported("making a debuggable cache", why));
        }
        let pages = len.div_ceil(PAGE);
        let size = u32::try_from(pages * PAGE).expect("a cache is smaller than 4 GiB");
        // That is only the most that a view may ask for.
        let protection = PAGE_EXECUTE_READWRITE | SEC_RESERVE;
        // SAFETY: it makes a section with no name and no file, and gives a new handle or null.
        let section = unsafe {
            let section = CreateFileMappingW(
                INVALID_HANDLE_VALUE,
                ptr::null(),
                protection,
                0,
                size,
                ptr::null(),
            );
            check("CreateFileMappingW", !section.is_null())?;
            OwnedHandle::from_raw_handle(section)
        };
        Ok(Self {
            executable: View::of(&section, FILE_MAP_READ | FILE_MAP_EXECUTE, hint)?,
            writable: View::of(&section, FILE_MAP_WRITE, 0)?,
            is_ready: (0..pages).map(|_| AtomicBool::new(false)).collect(),
        })
    }

    pub(crate) fn methods(&self) -> (Backing, Coherence) {
        (Backing::Section, Coherence::Flushing)
    }

    #[inline]
    pub(crate) fn range(&self) -> Range<CodeAddr> {
        CodeAddr(self.executable.0)..CodeAddr(self.executable.0 + self.is_ready.len() * PAGE)
    }

    /// The caller has an extent on each of the pages, so none is being reset.
    pub(crate) fn commit(&self, bytes: Range<usize>) -> Result<(), Error> {
        let pages = bytes.start / PAGE..bytes.end.div_ceil(PAGE);
        // Pairs with the Release below.
        if bytes.is_empty() || self.is_ready[pages.clone()].iter().all(|page| page.load(Acquire)) {
            return Ok(());
        }
        for (view, protection) in
            [(&self.writable, PAGE_READWRITE), (&self.executable, PAGE_EXECUTE_READ)]
        {
            // SAFETY: the pages are the view's. One that is committed already keeps its bytes and its protection.
            let start =
                unsafe { VirtualAlloc(view.at(bytes.start), bytes.len(), MEM_COMMIT, protection) };
            check("VirtualAlloc", !start.is_null())?;
        }
        for page in pages {
            // Until it is written, a page that was reset can turn to zeros at any time.
            // SAFETY: it is committed, and a locked instruction that changes nothing disturbs no other writer.
            unsafe {
                std::arch::asm!("lock or byte ptr [{}], 0", in(reg) self.writable.at(page * PAGE), options(nostack))
            };
            // Pairs with the Acquire above.
            self.is_ready[page].store(true, Release);
        }
        Ok(())
    }

    pub(crate) fn writable(&self, offset: usize) -> NonNull<u8> {
        NonNull::new(self.writable.at(offset).cast()).expect("nothing is mapped at zero")
    }

    pub(crate) fn is_staged(&self) -> bool {
        false
    }

    /// # Safety
    /// The bytes at `offset` lie in an extent that the caller owns, and nobody runs or reads.
    pub(crate) unsafe fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.commit(offset..offset + bytes.len())?;
        // SAFETY: the caller owns the target, which is within the view, so `bytes` cannot overlap it.
        unsafe {
            self.writable
                .at(offset)
                .cast::<u8>()
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        };
        Ok(())
    }

    /// # Safety
    /// It is an aligned word of an extent that is not free.
    pub(in crate::sys) unsafe fn write_word(
        &self,
        offset: usize,
        store: impl FnOnce(&AtomicU64),
    ) -> Result<(), Error> {
        // SAFETY: the word is aligned, committed, and written only here once its body may run.
        store(unsafe { AtomicU64::from_ptr(self.writable.at(offset).cast()) });
        Ok(())
    }

    /// # Safety
    /// No extent lies on these pages, or is reserved during the call.
    pub(crate) unsafe fn release(&self, pages: Range<usize>) -> Result<(), Error> {
        // Relaxed: the ledger's lock orders this before the next extent's commit.
        self.is_ready[pages.start / PAGE..pages.end / PAGE]
            .iter()
            .for_each(|page| page.store(false, Relaxed));
        // SAFETY: nothing refers to their bytes.
        let start = unsafe {
            VirtualAlloc(self.writable.at(pages.start), pages.len(), MEM_RESET, PAGE_READWRITE)
        };
        check("VirtualAlloc", !start.is_null())?;
        for view in [&self.writable, &self.executable] {
            // SAFETY: for pages that are not locked, it reports that, and takes them out of the working set.
            unsafe { VirtualUnlock(view.at(pages.start), pages.len()) };
        }
        Ok(())
    }

    /// The flush is never left out: it is how an emulator of x86-64 hears of new code.
    pub(crate) fn make_visible(
        &self,
        mut extents: impl Iterator<Item = Range<usize>>,
        fetched: Fetched,
    ) -> Result<(), Error> {
        extents.try_for_each(|bytes| {
            // SAFETY: it changes no byte.
            let done = unsafe {
                FlushInstructionCache(
                    GetCurrentProcess(),
                    self.executable.at(bytes.start),
                    bytes.len(),
                )
            };
            check("FlushInstructionCache", done != 0)
        })?;
        if fetched == Fetched::OldBytes {
            // It interrupts each core that runs this process, and returning from that discards what the core has fetched.
            // SAFETY: it has no preconditions.
            unsafe { FlushProcessWriteBuffers() };
        }
        Ok(())
    }
}

/// Windows has no fork, and chooses for itself what a dump holds.
impl CodeMemory {
    pub(crate) fn dump_only(&self, _resident: impl Iterator) {}

    #[inline]
    pub(crate) fn ensure_not_forked(&self) -> Result<(), Error> {
        Ok(())
    }

    pub(crate) fn snapshot(&self, _resident: Vec<Range<usize>>) -> Result<Snapshot<'_>, Error> {
        Err(Error::Forked)
    }

    /// # Safety
    /// It is never called.
    pub(crate) unsafe fn take_over(&self, _: Result<Snapshot<'_>, Error>, _: Option<&str>) -> bool {
        false
    }
}

/// It is committed whole, since a lookup may read any of it. It takes memory only where it is touched.
pub(crate) struct ZeroedWords(MmapRaw);

impl ZeroedWords {
    pub(crate) fn new(len: usize) -> Result<Self, Error> {
        let map = MmapMut::map_anon(len * size_of::<u32>());
        map.map(|map| Self(map.into())).map_err(Error::os("CreateFileMappingW"))
    }

    #[inline]
    pub(crate) fn get(&self) -> &[AtomicU32] {
        // SAFETY: the mapping is page-aligned, starts as zeros, and is used only through this slice.
        unsafe {
            std::slice::from_raw_parts(self.0.as_mut_ptr().cast(), self.0.len() / size_of::<u32>())
        }
    }
}

/// A failure only keeps the memory.
///
/// # Safety
/// As for [`discard`](crate::sys::discard), and these are whole pages.
pub(in crate::sys) unsafe fn discard_pages(start: *mut c_void, len: usize) {
    // SAFETY: nobody needs their bytes, and they stay committed. Unlocking takes them out of the working set.
    unsafe {
        VirtualAlloc(start, len, MEM_RESET, PAGE_READWRITE);
        VirtualUnlock(start, len);
    }
}

pub(crate) fn page_size() -> usize {
    PAGE
}
