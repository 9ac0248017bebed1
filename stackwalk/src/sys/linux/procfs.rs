//! What `/proc` says of this process's threads.
//!
//! These are bare system calls into the caller's buffers: none allocates, or is a cancellation point. Every path goes
//! through a thread's own directory, since most of `/proc/self` dies with the main thread.

use super::{Refused, check};
use std::ffi::{CStr, c_int};
use std::fmt;
use std::io::Write;

/// A file that is open for reading.
pub(super) struct File(c_int);

impl File {
    pub(super) fn open(path: fmt::Arguments<'_>) -> Result<Self, Refused> {
        Self::open_at(libc::AT_FDCWD, path)
    }

    /// `path` leads on from this directory.
    pub(super) fn open_within(&self, path: fmt::Arguments<'_>) -> Result<Self, Refused> {
        Self::open_at(self.0, path)
    }

    fn open_at(directory: c_int, path: fmt::Arguments<'_>) -> Result<Self, Refused> {
        let mut name = [0_u8; 64];
        (&mut name[..63]).write_fmt(path).expect("the paths are short");
        let flags = libc::O_RDONLY | libc::O_CLOEXEC;
        // SAFETY: the name ends with a zero.
        let opened = unsafe { libc::syscall(libc::SYS_openat, directory, &name, flags) };
        check("opening a file in /proc", opened).map(|()| Self(opened as c_int))
    }

    pub(super) fn of_thread(id: i32, name: &str) -> Result<Self, Refused> {
        Self::open(format_args!("/proc/self/task/{id}/{name}"))
    }

    /// As much as one call gives, which is nothing at the end.
    pub(super) fn read<'a>(&self, buffer: &'a mut [u8]) -> Result<&'a [u8], Refused> {
        // SAFETY: the buffer has that length.
        let len =
            unsafe { libc::syscall(libc::SYS_read, self.0, buffer.as_mut_ptr(), buffer.len()) };
        check("reading a file in /proc", len).map(|()| &buffer[..len as usize])
    }

    /// Says whether the file had enough at `offset`.
    pub(super) fn fill_from(&self, offset: usize, buffer: &mut [u8]) -> bool {
        // SAFETY: the buffer has that length.
        let len = unsafe {
            libc::syscall(libc::SYS_pread64, self.0, buffer.as_mut_ptr(), buffer.len(), offset)
        };
        len as usize == buffer.len()
    }

    /// Gives `visit` the name of each entry of a directory.
    pub(super) fn for_each_name(
        &self,
        mut visit: impl FnMut(&str) -> Result<(), Refused>,
    ) -> Result<(), Refused> {
        // Where a `linux_dirent64` has them.
        const LENGTH: usize = 16;
        const NAME: usize = 19;
        let mut buffer = [0_u8; 2048];
        loop {
            // SAFETY: the buffer has that length.
            let len = unsafe {
                libc::syscall(libc::SYS_getdents64, self.0, buffer.as_mut_ptr(), buffer.len())
            };
            let mut entries =
                check("listing a directory of /proc", len).map(|()| &buffer[..len as usize])?;
            if entries.is_empty() {
                return Ok(());
            }
            while let Some(&[low, high]) = entries.get(LENGTH..LENGTH + 2) {
                let name = CStr::from_bytes_until_nul(&entries[NAME..]).unwrap_or_default();
                visit(name.to_str().unwrap_or_default())?;
                entries = &entries[u16::from_ne_bytes([low, high]).into()..];
            }
        }
    }

    /// Gives `visit` the beginning of each line, which is enough to hold any field that we read.
    pub(super) fn for_each_line(&self, mut visit: impl FnMut(&str)) -> Result<(), Refused> {
        let (mut buffer, mut line, mut len) = ([0; 2048], [0; 128], 0);
        while let bytes @ [_, ..] = self.read(&mut buffer)? {
            for part in bytes.split_inclusive(|&byte| byte == b'\n') {
                len += (&mut line[len..]).write(part).unwrap_or(0);
                if part.ends_with(b"\n") {
                    let line = &line[..std::mem::take(&mut len)];
                    visit(line.utf8_chunks().next().map_or("", |it| it.valid().trim_ascii_end()));
                }
            }
        }
        Ok(())
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { libc::syscall(libc::SYS_close, self.0) };
    }
}

/// The name that debuggers and `ps` show.
pub(crate) fn thread_name(id: i32) -> String {
    let mut buffer = [0; 64];
    let name = File::of_thread(id, "comm").and_then(|file| file.read(&mut buffer));
    name.map_or("unnamed".into(), |name| String::from_utf8_lossy(name.trim_ascii_end()).into())
}

/// Some of a thread's `status`.
#[derive(Default)]
pub(super) struct Status {
    /// The letter that `ps` shows.
    pub(super) state: char,
    /// A bit for each signal that it blocks.
    blocked: u64,
    pub(super) id: i32,
    /// How many the process has.
    pub(super) threads: usize,
}

impl Status {
    pub(super) fn of(id: i32) -> Result<Self, Refused> {
        Self::read(&File::of_thread(id, "status")?)
    }

    pub(super) fn of_caller() -> Result<Self, Refused> {
        Self::read(&File::open(format_args!("/proc/thread-self/status"))?)
    }

    fn read(file: &File) -> Result<Self, Refused> {
        let mut status = Self::default();
        file.for_each_line(|line| match line.split_once(":\t") {
            Some(("State", value)) => status.state = value.chars().next().unwrap_or_default(),
            Some(("SigBlk", value)) => status.blocked = u64::from_str_radix(value, 16).unwrap_or(0),
            Some(("Pid", value)) => status.id = value.parse().unwrap_or(0),
            Some(("Threads", value)) => status.threads = value.parse().unwrap_or(0),
            _ => {}
        })?;
        Ok(status)
    }

    pub(super) fn blocks(&self, signal: i32) -> bool {
        self.blocked >> (signal - 1) & 1 == 1
    }

    pub(super) fn has_exited(&self) -> bool {
        matches!(self.state, 'Z' | 'X')
    }
}
