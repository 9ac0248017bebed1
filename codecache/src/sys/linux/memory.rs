//! Executable memory that is never writable where it is executable (rule 14).
//!
//! It is mapped twice: code runs from one view and is written through the other. For debuggers, which cannot
//! plant breakpoints in a shared mapping, there is instead one private view, written as they write it, through
//! `/proc/thread-self/mem`. No page ever stops being executable, so code keeps running while its neighbours are written.
//!
//! No descriptor stays open, except under an emulator.
//!
//! The memory is anonymous and shared, and `mremap` makes its second view, because perf reads a runtime's own map file for
//! such memory but not for a memfd. A memfd is used only if that memory cannot be mapped twice or made executable. The
//! private view lends a copy at a fixed offset for writing, and writes that to the code afterwards.

use super::explained;
use super::fork::Inheritance;
use super::views::{EXECUTABLE, View, Views};
use crate::config::Config;
use crate::error::Error;
use crate::stats::{Backing, Coherence};
use memmap2::{Advice, MmapOptions, MmapRaw};
use stackwalk::CodeAddr;
use stackwalk::internal::undisturbed;
use stackwalk::sync::plain::Mutex;
use std::fs::{File, OpenOptions};
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

/// A core dump holds the code, and a fork copies it, in parts of at least this size, and in no more parts than that. Each may be a
/// mapping of its own.
const SMALLEST_PART: usize = 256 << 10;
const MOST_PARTS: usize = 1024;

pub(crate) struct CodeMemory {
    pub(super) views: ManuallyDrop<Views>,
    /// Stands in for the writable view, if there is none.
    staging: Option<View>,
    /// Relaxed: it changes only in a child, while that has one thread.
    pub(super) is_memfd: AtomicBool,
    pub(super) inheritance: Inheritance,
    /// Whether a core dump holds each part. Relaxed: only a dump depends on it.
    dumped: Box<[AtomicBool]>,
    pub(super) part_size: usize,
    /// Whether a tool translates the code, and the memfd if that is so.
    pub(super) is_translated: bool,
    pub(super) file: Mutex<Option<File>>,
    pub(super) lacks_membarrier: AtomicBool,
}

impl CodeMemory {
    pub(crate) fn new(len: usize, hint: usize, config: &Config) -> Result<Self, Error> {
        let len = len.next_multiple_of(page_size());
        if config.debuggable {
            return Self::of((Views::private(len, hint)?, None), config);
        }
        let memory = Self::of(Views::dual(len, hint)?, config)?;
        // Only a file's pages can be mapped anew without being writable for a moment.
        if memory.is_translated && !memory.is_memfd.load(Relaxed) && Views::of_memfd(len, 0).is_ok()
        {
            drop(memory);
            return Self::of(Views::of_memfd(len, hint)?, config);
        }
        Ok(memory)
    }

    fn of((views, file): (Views, Option<File>), config: &Config) -> Result<Self, Error> {
        let len = views.executable.len;
        let part_size = SMALLEST_PART.max(len.div_ceil(MOST_PARTS).next_power_of_two());
        let mut memory = Self {
            is_memfd: AtomicBool::new(file.is_some()),
            staging: views.writable.is_none().then(|| View::scratch(len)).transpose()?,
            views: ManuallyDrop::new(views),
            inheritance: Inheritance::new(config.inheritable, len.div_ceil(part_size))?,
            dumped: (0..len.div_ceil(part_size)).map(|_| AtomicBool::new(false)).collect(),
            part_size,
            is_translated: false,
            file: Mutex::new(file),
            lacks_membarrier: AtomicBool::new(false),
        };
        memory.views.both().try_for_each(|view| memory.keep_from_children(view, 0..len))?;
        memory.choose_coherence()?;
        memory.dump_nothing();
        Ok(memory)
    }

    pub(crate) fn methods(&self) -> (Backing, Coherence) {
        let backing = match self.views.writable {
            Some(_) if self.is_memfd.load(Relaxed) => Backing::Memfd,
            Some(_) => Backing::SharedMemory,
            None => Backing::Private,
        };
        (backing, self.coherence())
    }

    #[inline]
    pub(crate) fn range(&self) -> Range<CodeAddr> {
        let View { start, len } = self.views.executable;
        CodeAddr(start)..CodeAddr(start + len)
    }

    /// Readies the pages of an extent that has just been reserved. Here the first touch does.
    #[inline]
    pub(crate) fn commit(&self, _bytes: Range<usize>) -> Result<(), Error> {
        self.ensure_writable()
    }

    /// Where the byte at `offset` is lent for writing.
    pub(crate) fn writable(&self, offset: usize) -> NonNull<u8> {
        let view = self.views.writable.as_ref().or(self.staging.as_ref());
        view.and_then(|it| NonNull::new(it.at(offset).cast())).expect("it has one or the other")
    }

    /// Whether what is lent is only a copy, which has to be written to the code afterwards.
    pub(crate) fn is_staged(&self) -> bool {
        self.staging.is_some()
    }

    /// # Safety
    /// The bytes at `offset` lie in an extent that the caller owns, and nobody runs or reads.
    pub(crate) unsafe fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.ensure_writable()?;
        if self.is_staged() {
            // Opened each time: a child that inherited the descriptor could write to its parent.
            return undisturbed(|| {
                let memory = OpenOptions::new().write(true).open("/proc/thread-self/mem");
                let memory = memory.map_err(Error::os("open of /proc/thread-self/mem"))?;
                let written = memory.write_all_at(bytes, self.address(offset).0 as u64);
                written.map_err(Error::os("pwrite to /proc/thread-self/mem"))
            });
        }
        // SAFETY: the caller owns the target, which is within the view, so `bytes` cannot overlap it.
        unsafe {
            self.writable(offset).as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        };
        Ok(())
    }

    /// Lends `store` the word at `offset`, at an address where it can be written.
    ///
    /// # Safety
    /// It is an aligned word of an extent that is not free.
    pub(in crate::sys) unsafe fn write_word(
        &self,
        offset: usize,
        store: impl FnOnce(&AtomicU64),
    ) -> Result<(), Error> {
        self.ensure_writable()?;
        let view = self.views.writable.as_ref().unwrap_or(&self.views.executable);
        // Private memory is made writable for a moment: the kernel may copy to it a byte at a time.
        let protect = |protection| match (&self.views.writable, offset & !(page_size() - 1)) {
            (Some(_), _) => Ok(()),
            // SAFETY: both protections let the page be read and run.
            (None, page) => unsafe { view.protect(page..page + page_size(), protection) },
        };
        // `map_afresh` changes protections too, under this lock.
        let _alone = self.views.writable.is_none().then(|| self.file.lock());
        protect(EXECUTABLE | libc::PROT_WRITE)?;
        // SAFETY: the word is aligned, in the view, and written only here once its body may run.
        store(unsafe { AtomicU64::from_ptr(view.at(offset).cast()) });
        // The store has been made, and the caller must hear of it.
        let _ = protect(EXECUTABLE);
        Ok(())
    }

    /// Gives whole pages back to the system. They then read as zeros.
    ///
    /// # Safety
    /// No body lies on them.
    pub(crate) unsafe fn release(&self, pages: Range<usize>) -> Result<(), Error> {
        self.ensure_writable()?;
        let (view, advice) = match &self.views.writable {
            // `MADV_DONTNEED` would only unmap shared pages, and free nothing.
            Some(writable) => (writable, libc::MADV_REMOVE),
            None => (&self.views.executable, libc::MADV_DONTNEED),
        };
        self.note_release(pages.clone());
        if let Some(staging) = &self.staging {
            // SAFETY: no body lies on these pages, so none is being written.
            let _ = unsafe { staging.advise(pages.clone(), libc::MADV_DONTNEED) };
        }
        // SAFETY: no body lies on these pages, so nothing refers to them.
        unsafe { view.advise(pages, advice) }
    }
}

/// Core dumps. A failure only makes one larger or smaller.
impl CodeMemory {
    pub(super) fn dump_nothing(&self) {
        for view in self.views.both() {
            // SAFETY: the advice changes no byte.
            let _ = unsafe { view.advise(0..view.len, libc::MADV_DONTDUMP) };
        }
        self.dumped.iter().for_each(|part| part.store(false, Relaxed));
    }

    pub(super) fn dump(&self, bytes: Range<usize>) {
        self.parts(bytes).for_each(|part| self.set_dumped(part, true));
    }

    /// Leaves in a dump only the parts that `resident` touches.
    pub(crate) fn dump_only(&self, resident: impl Iterator<Item = Range<usize>>) {
        let mut wanted = vec![false; self.dumped.len()];
        resident.for_each(|bytes| wanted[self.parts(bytes)].fill(true));
        wanted.into_iter().enumerate().for_each(|(part, wanted)| self.set_dumped(part, wanted));
    }

    pub(super) fn parts(&self, bytes: Range<usize>) -> Range<usize> {
        bytes.start / self.part_size..bytes.end.div_ceil(self.part_size)
    }

    fn set_dumped(&self, part: usize, wanted: bool) {
        if self.dumped[part].load(Relaxed) != wanted {
            let (view, start) = (&self.views.executable, part * self.part_size);
            let advice = if wanted { libc::MADV_DODUMP } else { libc::MADV_DONTDUMP };
            // SAFETY: the advice changes no byte.
            let _ = unsafe { view.advise(start..view.len.min(start + self.part_size), advice) };
            self.dumped[part].store(wanted, Relaxed);
        }
    }
}

impl Drop for CodeMemory {
    fn drop(&mut self) {
        // In a child the addresses were free, and may belong to some other mapping by now.
        if self.ensure_not_forked().is_ok() {
            // SAFETY: this is the only drop of the field.
            unsafe { ManuallyDrop::drop(&mut self.views) };
        }
        // Closing it is a cancellation point. In a child, a lost thread may have the lock.
        undisturbed(|| drop(self.file.try_lock().and_then(|mut file| file.take())));
    }
}

/// A table that takes memory only where it is written.
pub(crate) struct ZeroedWords(MmapRaw);

impl ZeroedWords {
    pub(crate) fn new(len: usize) -> Result<Self, Error> {
        let map = MmapOptions::new().len(len * size_of::<u32>()).no_reserve_swap().map_anon();
        let map = map.map_err(|cause| explained("mmap", cause))?;
        // A dump that goes through a pipe would hold all of it. It can be made again from the ledger.
        let _ = map.advise(Advice::DontDump);
        Ok(Self(map.into()))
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
pub(in crate::sys) unsafe fn discard_pages(start: *mut libc::c_void, len: usize) {
    // SAFETY: nobody needs their bytes.
    unsafe { libc::madvise(start, len, libc::MADV_DONTNEED) };
}

pub(crate) fn page_size() -> usize {
    // SAFETY: it only reads a constant of the process.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}
