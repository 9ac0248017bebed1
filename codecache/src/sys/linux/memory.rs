//! Executable memory that is never writable where it is executable (rule 14).
//!
//! One memfd is mapped twice: code runs from one view and is written through the other. For
//! debuggers, which cannot plant breakpoints in a shared mapping, there is instead one private view,
//! written as they write it, through `/proc/self/mem`. No protection is ever flipped, so code keeps
//! running while its neighbours on the page are written.
//!
//! A forked child inherits neither view, and no descriptor stays open.

use crate::arch;
use crate::error::Error;
use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use stackwalk::CodeAddr;
use std::fs::{File, OpenOptions};
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;

pub(crate) struct CodeMemory {
    views: ManuallyDrop<Views>,
    /// A page whose first byte is 1, but 0 in a forked child.
    fork_marker: MmapRaw,
}

struct Views {
    executable: MmapRaw,
    writable: Option<MmapRaw>,
}

impl CodeMemory {
    pub(crate) fn new(len: usize, debuggable: bool) -> Result<Self, Error> {
        membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_SYNC_CORE)?;
        let len = len.next_multiple_of(page_size());
        let views = if debuggable { Views::private(len) } else { Views::dual(len) }?;
        for view in views.writable.iter().chain([&views.executable]) {
            view.advise(Advice::DontFork).map_err(Error::os("madvise"))?;
        }

        let mut fork_marker = MmapOptions::new().len(1).map_anon().map_err(Error::os("mmap"))?;
        fork_marker[0] = 1;
        // SAFETY: the range is our own mapping, and the advice changes nothing in this process.
        let status =
            unsafe { libc::madvise(fork_marker.as_mut_ptr().cast(), 1, libc::MADV_WIPEONFORK) };
        check("madvise", status.into())?;

        let memory = Self { views: ManuallyDrop::new(views), fork_marker: fork_marker.into() };
        if debuggable {
            // Some kernels forbid such writes. Find out now.
            // SAFETY: nobody else knows this memory yet.
            unsafe { memory.write(0, &arch::TRAP) }?;
        }
        Ok(memory)
    }

    #[inline]
    pub(crate) fn range(&self) -> Range<CodeAddr> {
        self.address(0)..self.address(self.views.executable.len())
    }

    #[inline]
    pub(crate) fn address(&self, offset: usize) -> CodeAddr {
        CodeAddr(self.views.executable.as_ptr().expose_provenance() + offset)
    }

    #[inline]
    pub(crate) fn ensure_not_forked(&self) -> Result<(), Error> {
        // SAFETY: the page is mapped, in a child too. Volatile, since it is `fork` that changes it.
        match unsafe { self.fork_marker.as_ptr().read_volatile() } {
            0 => Err(Error::Forked),
            _ => Ok(()),
        }
    }

    /// Where the byte at `offset` can be written, if there is such a view.
    pub(crate) fn writable(&self, offset: usize) -> Option<NonNull<u8>> {
        NonNull::new(self.views.writable.as_ref()?.as_mut_ptr().wrapping_add(offset))
    }

    /// # Safety
    /// The bytes at `offset` lie in an extent that the caller owns, and nobody runs or reads.
    pub(crate) unsafe fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.ensure_not_forked()?;
        let Some(writable) = &self.views.writable else {
            // Opened each time: a child that inherited the descriptor could write to its parent.
            let memory = OpenOptions::new().write(true).open("/proc/self/mem");
            let memory = memory.map_err(Error::os("open of /proc/self/mem"))?;
            let written = memory.write_all_at(bytes, self.address(offset).0 as u64);
            return written.map_err(Error::os("pwrite to /proc/self/mem"));
        };
        // SAFETY: the caller owns the target, which is within the view, so `bytes` cannot overlap it.
        unsafe {
            writable.as_mut_ptr().add(offset).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        };
        Ok(())
    }

    /// Fills `range` with traps, each on an instruction boundary.
    ///
    /// # Safety
    /// As for `write`.
    pub(crate) unsafe fn fill_with_traps(&self, range: Range<usize>) -> Result<(), Error> {
        const RUN: usize = 1024;
        static TRAPS: [[u8; 4]; RUN / 4 + 1] = [arch::TRAP; _];
        for offset in range.clone().step_by(RUN) {
            let traps = &TRAPS.as_flattened()[offset % 4..][..RUN.min(range.end - offset)];
            // SAFETY: this is part of `range`.
            unsafe { self.write(offset, traps) }?;
        }
        Ok(())
    }

    /// The first half of making written code runnable; `serialise_cores` is the second.
    pub(crate) fn flush(&self, bytes: Range<usize>) {
        // SAFETY: every extent lies within the view.
        unsafe {
            arch::flush_instruction_cache(self.address(bytes.start)..self.address(bytes.end))
        };
    }

    /// Makes every core drop the instructions that it has already fetched.
    pub(crate) fn serialise_cores(&self) -> Result<(), Error> {
        membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE)
    }

    /// Gives whole pages back to the system. They then read as zeros.
    ///
    /// # Safety
    /// No body lies on them.
    pub(crate) unsafe fn release(&self, pages: Range<usize>) -> io::Result<()> {
        let (view, advice) = match &self.views.writable {
            // `DontNeed` would only unmap shared pages, and free nothing.
            Some(writable) => (writable, UncheckedAdvice::Remove),
            None => (&self.views.executable, UncheckedAdvice::DontNeed),
        };
        // SAFETY: no body lies on these pages, so nothing refers to them.
        unsafe { view.unchecked_advise_range(advice, pages.start, pages.len()) }
    }
}

impl Drop for CodeMemory {
    fn drop(&mut self) {
        // In a child the addresses were free, and may belong to some other mapping by now.
        if self.ensure_not_forked().is_ok() {
            // SAFETY: this is the only drop of the field.
            unsafe { ManuallyDrop::drop(&mut self.views) };
        }
    }
}

impl Views {
    fn dual(len: usize) -> Result<Self, Error> {
        // SAFETY: the name is a C string.
        let fd = unsafe { libc::memfd_create(c"codecache".as_ptr(), libc::MFD_CLOEXEC) };
        check("memfd_create", fd.into())?;
        // SAFETY: the descriptor is new, and ours alone.
        let file = unsafe { File::from_raw_fd(fd) };
        file.set_len(len as u64).map_err(Error::os("ftruncate"))?;
        let writable = MmapOptions::new().map_raw(&file).map_err(Error::os("mmap"))?;
        // SAFETY: it becomes a raw mapping at once, so no slice of the changing file is ever made.
        let executable =
            unsafe { MmapOptions::new().map_exec(&file) }.map_err(Error::os("mmap"))?;
        Ok(Self { executable: executable.into(), writable: Some(writable) })
    }

    fn private(len: usize) -> Result<Self, Error> {
        let pages = MmapOptions::new().len(len).no_reserve_swap().map_anon();
        let executable = pages.map_err(Error::os("mmap"))?.make_exec();
        Ok(Self { executable: executable.map_err(Error::os("mprotect"))?.into(), writable: None })
    }
}

/// A table that takes memory only where it is written.
pub(crate) struct ZeroedWords(MmapRaw);

impl ZeroedWords {
    pub(crate) fn new(len: usize) -> Result<Self, Error> {
        let map = MmapOptions::new().len(len * size_of::<u32>()).no_reserve_swap().map_anon();
        Ok(Self(map.map_err(Error::os("mmap"))?.into()))
    }

    #[inline]
    pub(crate) fn get(&self) -> &[AtomicU32] {
        // SAFETY: the mapping is page-aligned, starts as zeros, and is used only through this slice.
        unsafe {
            std::slice::from_raw_parts(self.0.as_mut_ptr().cast(), self.0.len() / size_of::<u32>())
        }
    }
}

pub(crate) fn page_size() -> usize {
    // SAFETY: it only reads a constant of the process.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

fn membarrier(command: libc::c_int) -> Result<(), Error> {
    // SAFETY: the call takes no pointer.
    check("membarrier", unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) })
}

fn check(call: &'static str, status: libc::c_long) -> Result<(), Error> {
    match status {
        -1 => Err(Error::Os { call, cause: io::Error::last_os_error() }),
        _ => Ok(()),
    }
}
