//! Linux.

mod coherence;
pub(crate) mod convention;
#[cfg(feature = "gdb")]
mod debugger;
mod fork;
mod memory;
mod reservation;
mod unwind;
mod views;

use crate::error::Error;
use std::mem::MaybeUninit;
use std::{io, ptr};

#[cfg(feature = "gdb")]
pub(crate) use debugger::debugger_interface;
pub(crate) use fork::Snapshot;
pub(super) use memory::discard_pages;
pub(crate) use memory::{CodeMemory, ZeroedWords, page_size};
pub(crate) use reservation::{Reservation, host_code};
pub(crate) use unwind::{UnwindTables, freeze_unwinder};

#[cfg(feature = "cranelift")]
pub(crate) fn dlsym(name: &str) -> Option<*const u8> {
    let in_c = std::ffi::CString::new(name).ok()?;
    // SAFETY: it is a C string that outlives the call.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, in_c.as_ptr()) };
    (!address.is_null())
        .then_some(address.cast_const().cast())
        .or_else(|| super::libcalls::find(name))
}

/// Nanoseconds on the clock that `perf record -k mono` stamps its samples with.
#[cfg(feature = "jitdump")]
pub(crate) fn perf_clock() -> Option<u64> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable. With a clock that every kernel has, the call cannot fail.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    Some(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// It does not allocate, and is never zero.
pub(crate) fn thread_id() -> u32 {
    // SAFETY: it has no preconditions.
    unsafe { libc::gettid() }.cast_unsigned()
}

/// Whether a thread can always wait for another to end.
pub(super) const CAN_JOIN: bool = true;

/// Runs `spawn` on a brief thread of its own. Spawning gives the caller a thread-local with a destructor, whose record glibc
/// would leak if the caller were in a key's destructor.
pub(super) fn spawning<R: Send>(spawn: impl FnOnce() -> io::Result<R> + Send) -> io::Result<R> {
    extern "C" fn run(work: *mut libc::c_void) -> *mut libc::c_void {
        let _ours = stackwalk::internal::tsan::InLibrary::managing();
        // SAFETY: it is `work` below, whose thread waits for this one.
        unsafe { (*work.cast::<&mut (dyn FnMut() + Send)>())() };
        work
    }
    let (mut spawn, mut result, mut thread) = (Some(spawn), None, MaybeUninit::uninit());
    let mut work: &mut (dyn FnMut() + Send) = &mut || result = spawn.take().map(|spawn| spawn());
    // SAFETY: `work` outlives the thread, which is joined at once.
    let status = unsafe {
        // glibc keeps the stack for a later thread, so it is as large as Rust's are, and not as `ulimit -s`.
        let mut attributes = MaybeUninit::uninit();
        libc::pthread_attr_init(attributes.as_mut_ptr());
        libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), 2 << 20);
        let status = libc::pthread_create(
            thread.as_mut_ptr(),
            attributes.as_ptr(),
            run,
            (&raw mut work).cast(),
        );
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
        match status {
            0 => libc::pthread_join(thread.assume_init(), ptr::null_mut()),
            status => status,
        }
    };
    result.unwrap_or_else(|| Err(io::Error::from_raw_os_error(status)))
}

impl Error {
    /// Adds to the cause of a failed call.
    fn and(self, more: std::fmt::Arguments<'_>) -> Self {
        let Self::Os { call, cause } = self else { return self };
        Self::Os { call, cause: io::Error::new(cause.kind(), format!("{cause}; {more}")) }
    }
}

fn check(call: &'static str, status: libc::c_long) -> Result<(), Error> {
    if status == -1 { Err(explained(call, io::Error::last_os_error())) } else { Ok(()) }
}

/// Names the limits that may be why there is no memory.
fn explained(call: &'static str, cause: io::Error) -> Error {
    let is_memory = cause.kind() == io::ErrorKind::OutOfMemory;
    let limits = [(libc::RLIMIT_AS, "address space", 'v'), (libc::RLIMIT_DATA, "data", 'd')];
    limits.into_iter().fold(Error::Os { call, cause }, |error, (resource, name, flag)| match limit(
        resource as _,
    ) {
        Some(bytes) if is_memory => {
            error.and(format_args!("the {name} limit is {} MiB (ulimit -{flag})", bytes >> 20))
        }
        _ => error,
    })
}

/// The lowest of the limits that count mapped bytes, used or not.
pub(crate) fn mapping_limit() -> Option<usize> {
    [libc::RLIMIT_AS, libc::RLIMIT_DATA, libc::RLIMIT_FSIZE]
        .into_iter()
        .filter_map(|it| limit(it as _))
        .min()
}

fn limit(resource: u32) -> Option<usize> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: it writes only to `limit`, which says "no limit" if the call fails.
    unsafe { libc::getrlimit(resource as _, &mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur as usize)
}
