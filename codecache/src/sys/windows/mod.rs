//! Windows. `linux` says what each item is for.

pub(crate) mod convention;
mod memory;
mod reservation;
mod unwind;

use crate::error::Error;
use std::io;

pub(super) use memory::discard_pages;
pub(crate) use memory::{CodeMemory, Snapshot, ZeroedWords, page_size};
pub(crate) use reservation::{Reservation, host_code};
pub(crate) use unwind::UnwindTables;

/// Looks in the program and in the C runtimes: Windows has no search of all that is loaded.
#[cfg(feature = "cranelift")]
pub(crate) fn dlsym(name: &str) -> Option<*const u8> {
    use windows_sys::Win32::System::LibraryLoader::{GetModuleHandleA, GetProcAddress};
    let in_c = std::ffi::CString::new(name).ok()?;
    // Ours first: both are often loaded, and neither can free what the other has allocated.
    let is_ours_old = cfg!(target_env = "gnu") && !cfg!(target_abi = "llvm");
    let [ours, other] = if is_ours_old {
        [c"msvcrt.dll", c"ucrtbase.dll"]
    } else {
        [c"ucrtbase.dll", c"msvcrt.dll"]
    };
    let modules = [std::ptr::null(), ours.as_ptr(), other.as_ptr()];
    // SAFETY: both take C strings, and the first null for the program.
    let found = modules.into_iter().find_map(|module| unsafe {
        let module = Some(GetModuleHandleA(module.cast())).filter(|it| !it.is_null())?;
        GetProcAddress(module, in_c.as_ptr().cast())
    });
    found.map(|function| function as _).or_else(|| super::libcalls::find(name))
}

#[cfg(feature = "gdb")]
pub(crate) fn debugger_interface() -> Option<(*mut (), extern "C" fn())> {
    None
}

#[cfg(feature = "jitdump")]
pub(crate) fn perf_clock() -> Option<u64> {
    None
}

/// It does not allocate, and is never zero.
pub(crate) fn thread_id() -> u32 {
    // SAFETY: it has no preconditions.
    unsafe { windows_sys::Win32::System::Threading::GetCurrentThreadId() }
}

/// A DLL's destructors run under the loader's lock, without which no thread can start or end.
pub(super) const CAN_JOIN: bool = false;

pub(crate) fn mapping_limit() -> Option<usize> {
    None
}

pub(super) fn spawning<R>(spawn: impl FnOnce() -> R) -> R {
    spawn()
}

pub(crate) fn freeze_unwinder() -> impl Sized {}

fn unsupported(call: &'static str, why: &'static str) -> Error {
    Error::Os { call, cause: io::Error::new(io::ErrorKind::Unsupported, why) }
}

fn check(call: &'static str, has_succeeded: bool) -> Result<(), Error> {
    if has_succeeded { Ok(()) } else { Err(Error::Os { call, cause: io::Error::last_os_error() }) }
}
