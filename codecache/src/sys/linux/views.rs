//! The mappings of a cache's code.

use super::check;
use crate::error::Error;
use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};

pub(super) const WRITABLE: c_int = libc::PROT_READ | libc::PROT_WRITE;
pub(super) const EXECUTABLE: c_int = libc::PROT_READ | libc::PROT_EXEC;
const ANONYMOUS: c_int = libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

/// One mapping. Each range below is of whole pages in it, as offsets.
pub(super) struct View {
    pub(super) start: usize,
    pub(super) len: usize,
}

impl View {
    /// At `hint` if that is vacant and not zero.
    fn map(
        hint: usize,
        len: usize,
        protection: c_int,
        flags: c_int,
        file: Option<&File>,
    ) -> Result<Self, Error> {
        let fd = file.map_or(-1, File::as_raw_fd);
        // SAFETY: the kernel chooses an address that is vacant.
        Self::new(
            "mmap",
            unsafe {
                libc::mmap(std::ptr::without_provenance_mut(hint), len, protection, flags, fd, 0)
            },
            len,
        )
    }

    pub(super) fn inaccessible(hint: usize, len: usize) -> Result<Self, Error> {
        Self::map(hint, len, libc::PROT_NONE, libc::MAP_PRIVATE | ANONYMOUS, None)
    }

    /// Private memory that no core dump holds.
    pub(super) fn scratch(len: usize) -> Result<Self, Error> {
        let view = Self::map(0, len, WRITABLE, libc::MAP_PRIVATE | ANONYMOUS, None)?;
        // SAFETY: the advice changes no byte.
        let _ = unsafe { view.advise(0..len, libc::MADV_DONTDUMP) };
        Ok(view)
    }

    fn new(call: &'static str, start: *mut c_void, len: usize) -> Result<Self, Error> {
        check(call, start.addr().cast_signed() as _)
            .map(|()| Self { start: start.expose_provenance(), len })
    }

    pub(super) fn at(&self, offset: usize) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.start + offset)
    }

    /// # Safety
    /// The advice loses no byte that is in use.
    pub(super) unsafe fn advise(&self, pages: Range<usize>, advice: c_int) -> Result<(), Error> {
        // SAFETY: the pages are ours, and nothing that is in use is lost.
        check("madvise", unsafe { libc::madvise(self.at(pages.start), pages.len(), advice) }.into())
    }

    /// # Safety
    /// Nothing uses the pages in a way that this forbids.
    pub(super) unsafe fn protect(
        &self,
        pages: Range<usize>,
        protection: c_int,
    ) -> Result<(), Error> {
        // SAFETY: the pages are ours, and no use of them will fault.
        check(
            "mprotect",
            unsafe { libc::mprotect(self.at(pages.start), pages.len(), protection) }.into(),
        )
    }

    /// Maps executable pages anew, in one step, so that code can go on running in them.
    ///
    /// # Safety
    /// It is the executable view of `file`.
    pub(super) unsafe fn remap(&self, pages: Range<usize>, file: &File) -> Result<(), Error> {
        let (flags, offset) = (libc::MAP_SHARED | libc::MAP_FIXED, pages.start as _);
        // SAFETY: the same bytes take the place of themselves.
        let start = unsafe {
            libc::mmap(
                self.at(pages.start),
                pages.len(),
                EXECUTABLE,
                flags,
                file.as_raw_fd(),
                offset,
            )
        };
        check("mmap", start.addr().cast_signed() as _)
    }

    /// Keeps the addresses, and nothing behind them.
    ///
    /// # Safety
    /// Nothing uses the pages.
    pub(super) unsafe fn blank(&self, pages: Range<usize>) -> Result<(), Error> {
        let flags = libc::MAP_PRIVATE | libc::MAP_FIXED | ANONYMOUS;
        // SAFETY: the pages are ours, and unused.
        let start =
            unsafe { libc::mmap(self.at(pages.start), pages.len(), libc::PROT_NONE, flags, -1, 0) };
        check("mmap", start.addr().cast_signed() as _)
    }

    /// # Safety
    /// The pages lie in both, and nobody else uses ours.
    pub(super) unsafe fn copy_from(&self, other: &Self, pages: Range<usize>) {
        // SAFETY: the mappings are distinct. Bytes that another thread is writing are only copied, never used.
        unsafe { libc::memcpy(self.at(pages.start), other.at(pages.start), pages.len()) };
    }

    /// Moves `other` over the start of this mapping. If that succeeds, the caller forgets `other`.
    ///
    /// # Safety
    /// `other` is no longer, and has the same bytes wherever they are in use.
    pub(super) unsafe fn replace_with(&self, other: &Self) -> Result<(), Error> {
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: both mappings are ours, and nothing that is in use changes.
        let start = unsafe { libc::mremap(other.at(0), other.len, other.len, flags, self.at(0)) };
        check("mremap", start.addr().cast_signed() as _)
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and is not used again.
        unsafe { libc::munmap(self.at(0), self.len) };
    }
}

pub(super) struct Views {
    pub(super) executable: View,
    pub(super) writable: Option<View>,
}

/// Each `hint` is for the executable view.
impl Views {
    /// Gives the memfd too, if that is what they are of. Anonymous memory comes first, because perf reads a runtime's
    /// `perf-PID.map` for no other kind.
    pub(super) fn dual(len: usize, hint: usize) -> Result<(Self, Option<File>), Error> {
        // One policy forbids making memory executable later, and another mapping it so at first.
        let anonymous = Self::of_shared_memory(len, hint, WRITABLE)
            .or_else(|first| Self::of_shared_memory(len, hint, EXECUTABLE).map_err(|_| first));
        anonymous.map(|views| (views, None)).or_else(|first| {
            Self::of_memfd(len, hint).map_err(|second| {
                first.and(format_args!("a memfd cannot take its place: {second}"))
            })
        })
    }

    fn of_shared_memory(len: usize, hint: usize, at_first: c_int) -> Result<Self, Error> {
        let executable = View::map(hint, len, at_first, libc::MAP_SHARED | ANONYMOUS, None)?;
        // SAFETY: with an old length of zero it makes a second mapping, and leaves the first.
        let second = unsafe { libc::mremap(executable.at(0), 0, len, libc::MREMAP_MAYMOVE) };
        let writable = View::new("mremap", second, len)?;
        let (view, protection) =
            if at_first == WRITABLE { (&executable, EXECUTABLE) } else { (&writable, WRITABLE) };
        // SAFETY: nobody knows it yet.
        unsafe { view.protect(0..len, protection) }?;
        Ok(Self { executable, writable: Some(writable) })
    }

    pub(super) fn of_memfd(len: usize, hint: usize) -> Result<(Self, Option<File>), Error> {
        let file = memfd(len)?;
        let view =
            |hint, protection| View::map(hint, len, protection, libc::MAP_SHARED, Some(&file));
        Ok((
            Self { executable: view(hint, EXECUTABLE)?, writable: Some(view(0, WRITABLE)?) },
            Some(file),
        ))
    }

    pub(super) fn private(len: usize, hint: usize) -> Result<Self, Error> {
        Ok(Self {
            executable: View::map(hint, len, EXECUTABLE, libc::MAP_PRIVATE | ANONYMOUS, None)?,
            writable: None,
        })
    }

    pub(super) fn both(&self) -> impl Iterator<Item = &View> {
        self.writable.iter().chain([&self.executable])
    }
}

fn memfd(len: usize) -> Result<File, Error> {
    // Asked first, since passing it would raise `SIGXFSZ`.
    if let Some(limit) = super::limit(libc::RLIMIT_FSIZE as _).filter(|&limit| limit < len) {
        let cause = format!(
            "a capacity that takes {len} bytes is over the file-size limit of {limit} (ulimit -f)"
        );
        return Err(Error::Os {
            call: "ftruncate",
            cause: io::Error::new(io::ErrorKind::FileTooLarge, cause),
        });
    }
    // SAFETY: the name is a C string.
    let fd =
        unsafe { libc::syscall(libc::SYS_memfd_create, c"codecache".as_ptr(), libc::MFD_CLOEXEC) };
    check("memfd_create", fd)?;
    // SAFETY: the descriptor is new, and ours alone.
    let file = unsafe { File::from_raw_fd(fd as c_int) };
    file.set_len(len as u64).map_err(Error::os("ftruncate"))?;
    Ok(file)
}
