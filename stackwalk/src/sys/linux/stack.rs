//! Where a stack ends.

use super::thread::check_pthread;
use super::{Refused, check, timespec};
use crate::addr::{StackAddr, StackBounds};
use std::ffi::CStr;
use std::time::Duration;
use std::{mem, ptr};

/// The smallest page, and so the smallest guard.
pub(crate) const PROBE_STEP: usize = 4096;

/// The calling thread's own stack.
pub(crate) fn thread_stack() -> Result<StackBounds, Refused> {
    if super::thread_id().cast_unsigned() == std::process::id() {
        return main_stack();
    }
    let (mut attributes, mut low, mut size) = (mem::MaybeUninit::uninit(), ptr::null_mut(), 0);
    // SAFETY: the first call initialises `attributes`, which is not used after it is destroyed.
    unsafe {
        let status = libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr());
        check_pthread("pthread_getattr_np", status)?;
        libc::pthread_attr_getstack(attributes.as_ptr(), &mut low, &mut size);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
    }
    Ok(StackBounds { low: StackAddr(low.addr()), high: StackAddr(low.addr() + size) })
}

/// For this one glibc would read `/proc/self/maps`, and musl gives only what is mapped so far.
fn main_stack() -> Result<StackBounds, Refused> {
    /// What a stack with no limit is taken to have.
    const MOST: usize = 1 << 30;
    /// The loader's size, and the gap that the kernel keeps beneath a stack.
    const ABOVE_THE_LOADER: usize = 2 << 20;

    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is valid for the call.
    check("getrlimit", unsafe { libc::getrlimit(libc::RLIMIT_STACK, &mut limit) })?;
    // SAFETY: `getauxval` has no preconditions.
    let [name, loader, page] = [libc::AT_EXECFN, libc::AT_BASE, libc::AT_PAGESZ]
        .map(|key| unsafe { libc::getauxval(key) } as usize);
    if name == 0 {
        return Ok(StackBounds::EMPTY);
    }
    // SAFETY: the kernel puts the program's name, a C string, at the very end of the stack.
    let name_len = unsafe { CStr::from_ptr(ptr::with_exposed_provenance(name)) }.count_bytes();
    let high = (name + name_len + 1).next_multiple_of(page);
    // The limit may have been raised since the address space was laid out.
    let room = high.checked_sub(loader + ABOVE_THE_LOADER).unwrap_or(MOST);
    let size = (limit.rlim_cur as usize).min(room).min(MOST);
    Ok(StackBounds { low: StackAddr(high - size), high: StackAddr(high) })
}

/// Whether reading the aligned `addr` would not fault. It is async-signal-safe.
pub(crate) fn is_readable(addr: StackAddr) -> bool {
    // The kernel compares the word with this before it waits, for no time at all.
    const UNLIKELY: u32 = 0x5eed_5eed;
    let (operation, timeout) =
        (libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG, timespec(Duration::ZERO));
    // SAFETY: the kernel checks the address, and only reads there.
    let status = unsafe { libc::syscall(libc::SYS_futex, addr.0, operation, UNLIKELY, &timeout) };
    check("futex", status)
        .err()
        .is_none_or(|refused| refused.cause.raw_os_error() != Some(libc::EFAULT))
}
