//! Where a stack ends.

use super::thread::check_pthread;
use super::{Refused, check, keeping_errno, thread_id, timespec, unreported};
use crate::addr::{StackAddr, StackBounds, WORD};
use crate::arch;
use std::ffi::CStr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use std::{mem, ptr};

/// The smallest page, and so the smallest guard.
pub(crate) const PROBE_STEP: usize = 4096;

/// The calling thread's own stack, as far as it may grow now. It makes system calls.
pub(crate) fn thread_stack() -> Result<StackBounds, Refused> {
    if thread_id().cast_unsigned() != std::process::id() {
        return pthread_stack(super::thread::pthread_self());
    }
    let sp = arch::stack_pointer();
    let main = main_stack(sp)?;
    if main.contains(sp) {
        return Ok(main);
    }
    // The caller is on a fiber, or is a thread that has forked: that one has the process's id in the child.
    let is_apart = |own: &StackBounds| own.high <= main.low || own.low >= main.high;
    Ok(pthread_stack(super::thread::pthread_self()).ok().filter(is_apart).unwrap_or(main))
}

/// The same, for a caller that must not take a fiber's for it. Here that cannot happen.
pub(crate) fn first_stack() -> Option<StackBounds> {
    thread_stack().ok()
}

/// `bounds` with a lower end that takes in `sp`, if they are of the main stack and its limit has been raised that far.
/// It is async-signal-safe, and makes no system call unless `sp` is in the room that was left for that stack.
pub(crate) fn grown_stack(bounds: StackBounds, sp: StackAddr) -> Option<StackBounds> {
    let room = main_stack_room()?;
    if sp >= bounds.low || !room.contains(sp) || !room.contains(bounds.high) {
        return None;
    }
    let main = keeping_errno(|| main_stack(sp).ok())?;
    main.contains(sp).then_some(StackBounds { low: main.low, ..bounds })
}

/// `thread` is the `pthread_t` of one that does not exit meanwhile.
pub(super) fn pthread_stack(thread: usize) -> Result<StackBounds, Refused> {
    let (mut attributes, mut low, mut size) = (mem::MaybeUninit::uninit(), ptr::null_mut(), 0);
    // SAFETY: the first call initialises `attributes`, which is not used after it is destroyed.
    unsafe {
        let status = libc::pthread_getattr_np(thread as libc::pthread_t, attributes.as_mut_ptr());
        check_pthread("pthread_getattr_np", status)?;
        libc::pthread_attr_getstack(attributes.as_ptr(), &mut low, &mut size);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
    }
    Ok(StackBounds { low: StackAddr(low.addr()), high: StackAddr(low.addr() + size) })
}

/// For this one glibc would read `/proc/self/maps`, and musl gives only what is mapped so far.
pub(super) fn main_stack(sp: StackAddr) -> Result<StackBounds, Refused> {
    /// What a stack with no limit is taken to have, until it has used half of that.
    const UNLIMITED: usize = 1 << 30;

    let Some(room) = main_stack_room() else { return Ok(StackBounds::EMPTY) };
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is valid for the call.
    check("getrlimit", unsafe { libc::getrlimit(libc::RLIMIT_STACK, &mut limit) })?;
    let used = if room.contains(sp) { room.high.0 - sp.0 } else { 0 };
    let size = (limit.rlim_cur as usize).min(UNLIMITED.max(2 * used));
    Ok(StackBounds { low: room.low.max(StackAddr(room.high.0.saturating_sub(size))), ..room })
}

/// The addresses that were left free for the main stack as the process began, whatever its limit is now.
fn main_stack_room() -> Option<StackBounds> {
    /// The loader's size, and the gap that the kernel keeps between a stack and the next mapping.
    const ABOVE_A_NEIGHBOUR: usize = 2 << 20;
    /// A process that began with no limit has all its other mappings further away than this.
    const MOST: usize = 1 << 40;
    /// Relaxed: every thread works out the same value.
    static LOW: AtomicUsize = AtomicUsize::new(0);

    let high = main_stack_top()?;
    if LOW.load(Relaxed) == 0 {
        let neighbours = [libc::AT_BASE, libc::AT_PHDR, libc::AT_SYSINFO_EHDR].map(auxiliary_value);
        let floors =
            neighbours.into_iter().map(|it| it + ABOVE_A_NEIGHBOUR).filter(|&it| it < high.0);
        LOW.store(floors.fold(high.0.saturating_sub(MOST), usize::max), Relaxed);
    }
    Some(StackBounds { low: StackAddr(LOW.load(Relaxed)), high })
}

pub(super) fn main_stack_top() -> Option<StackAddr> {
    /// Relaxed: every thread works out the same value.
    static TOP: AtomicUsize = AtomicUsize::new(0);

    if TOP.load(Relaxed) == 0 {
        let name = Some(auxiliary_value(libc::AT_EXECFN)).filter(|&name| name != 0)?;
        // SAFETY: the kernel puts the program's name, a C string, at the very end of the stack.
        let len = unsafe { CStr::from_ptr(ptr::with_exposed_provenance(name)) }.count_bytes();
        TOP.store((name + len + 1).next_multiple_of(auxiliary_value(libc::AT_PAGESZ)), Relaxed);
    }
    Some(StackAddr(TOP.load(Relaxed)))
}

fn auxiliary_value(key: libc::c_ulong) -> usize {
    // SAFETY: `getauxval` has no preconditions.
    keeping_errno(|| unsafe { libc::getauxval(key) } as usize)
}

/// Whether reading the aligned `addr` would not fault. It is async-signal-safe.
pub(crate) fn is_readable(addr: StackAddr) -> bool {
    // The kernel compares the word with this before it waits, for no time at all.
    const UNLIKELY: u32 = 0x5eed_5eed;
    let (operation, timeout) =
        (libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG, timespec(Duration::ZERO));
    // SAFETY: the kernel checks the address, and only reads there.
    let wait = || unsafe { libc::syscall(libc::SYS_futex, addr.0, operation, UNLIKELY, &timeout) };
    error_of(wait) != Some(libc::EFAULT)
}

/// Fills `words` from the aligned `addr` on, unless that would fault. It is async-signal-safe.
pub(crate) fn try_read(addr: usize, words: &mut [usize]) -> bool {
    let len = size_of_val(words);
    let [to, from] = [words.as_mut_ptr().cast(), ptr::without_provenance_mut(addr)]
        .map(|iov_base| libc::iovec { iov_base, iov_len: len });
    let mut copied = 0;
    // By this thread's id, since the process's leads to no memory once the main thread has exited.
    let error = error_of(|| {
        // SAFETY: the kernel checks `from`, and `to` is `words`.
        copied = unsafe {
            libc::syscall(
                libc::SYS_process_vm_readv,
                thread_id(),
                &to,
                1_usize,
                &from,
                1_usize,
                0_usize,
            )
        };
        copied
    });
    if matches!(error, None | Some(libc::EFAULT)) {
        return copied as usize == len;
    }
    // An emulator or a sandbox has refused the call.
    let is_mapped = (addr..addr + len)
        .step_by(PROBE_STEP)
        .chain([addr + len - WORD])
        .all(|it| is_readable(StackAddr(it)));
    for (index, word) in words.iter_mut().enumerate().filter(|_| is_mapped) {
        // SAFETY: its page has just been probed.
        *word = unsafe { arch::read_word(addr + index * WORD) };
    }
    is_mapped
}

/// What a probing system call sets `errno` to, if it fails. Neither the host nor Memcheck hears of it.
fn error_of(probe: impl FnOnce() -> libc::c_long) -> Option<i32> {
    keeping_errno(|| check("a probe", unreported(probe)).err()?.cause.raw_os_error())
}
