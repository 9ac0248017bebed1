//! Where a stack ends.
//!
//! A stack is one reservation, committed from the top as far as it has grown. Reading the guard pages below that
//! from another thread would raise an exception, and stop the growth.

use super::{Refused, ThreadKey};
use crate::addr::{StackAddr, StackBounds};
use std::ffi::c_void;
use std::{mem, ptr};
use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEMORY_BASIC_INFORMATION, PAGE_GUARD, PAGE_NOACCESS, VirtualQuery,
};
use windows_sys::Win32::System::Threading::{GetCurrentThreadStackLimits, IsThreadAFiber};

pub(crate) const PROBE_STEP: usize = 4096;

/// The top of the stack that the thread began on. Each switch of fibers overwrites the system's record of it.
static FIRST_STACK: ThreadKey = ThreadKey::new();

/// The loader calls each function in these sections as a thread begins and ends.
#[used]
#[unsafe(link_section = ".CRT$XLB")]
static ON_THREAD_EVENT: extern "system" fn(*mut c_void, u32, *mut c_void) = note_first_stack;

extern "system" fn note_first_stack(_module: *mut c_void, reason: u32, _reserved: *mut c_void) {
    const PROCESS_ATTACH: u32 = 1;
    const THREAD_ATTACH: u32 = 2;
    // SAFETY: it has no preconditions.
    if reason == THREAD_ATTACH || reason == PROCESS_ATTACH && unsafe { IsThreadAFiber() } == 0 {
        // Without it, the thread is taken for one that is older than this library.
        let _ = FIRST_STACK.set(ptr::without_provenance(running_stack().high.0));
    }
}

pub(crate) fn running_stack() -> StackBounds {
    let (mut low, mut high) = (0, 0);
    // SAFETY: it only fills them in.
    unsafe { GetCurrentThreadStackLimits(&mut low, &mut high) };
    StackBounds { low: StackAddr(low), high: StackAddr(high) }
}

/// The calling thread's own stack. For a thread that is older than this library, the one that it is on.
pub(crate) fn thread_stack() -> Result<StackBounds, Refused> {
    Ok(first_stack().unwrap_or_else(running_stack))
}

/// The stack that the calling thread began on, unless it is older than this library.
pub(crate) fn first_stack() -> Option<StackBounds> {
    // So that the linker keeps it.
    std::hint::black_box(&ON_THREAD_EVENT);
    Some(FIRST_STACK.get().addr()).filter(|&high| high != 0).map(stack_up_to)
}

fn stack_up_to(high: usize) -> StackBounds {
    StackBounds { low: StackAddr(query(high - 1).AllocationBase.addr()), high: StackAddr(high) }
}

/// That of another thread, unless it is older than this library.
///
/// # Safety
/// `block` is the information block of a thread that is suspended.
pub(super) unsafe fn first_stack_of(block: usize) -> Option<StackBounds> {
    // SAFETY: the contracts are the same.
    Some(unsafe { FIRST_STACK.get_of(block) }).filter(|&high| high != 0).map(stack_up_to)
}

/// # Safety
/// `block` is the information block of a thread that cannot exit meanwhile.
pub(super) unsafe fn running_stack_of(block: usize) -> StackBounds {
    /// Where `NT_TIB` has `StackBase`.
    const STACK_BASE: usize = 8;
    // SAFETY: it lies in the block.
    stack_up_to(unsafe { crate::arch::read_word(block + STACK_BASE) })
}

/// All zeros if the address is not the process's. It takes no lock that a frozen thread can hold.
pub(super) fn query(address: usize) -> MEMORY_BASIC_INFORMATION {
    // SAFETY: all zeros is valid for it, and the call only fills it in.
    unsafe {
        let mut pages = mem::zeroed();
        VirtualQuery(ptr::without_provenance(address), &mut pages, size_of_val(&pages));
        pages
    }
}

/// Whether the stack that has the page above `addr` has grown this far, or is about to.
pub(crate) fn is_readable(addr: StackAddr) -> bool {
    let (page, above) = (query(addr.0), query(addr.0 + PROBE_STEP));
    page.State == MEM_COMMIT
        && page.Protect != PAGE_NOACCESS
        && page.AllocationBase == above.AllocationBase
}

/// A frame that has been made but not yet written may begin in the guard, where it holds nothing.
pub(super) fn above_the_guard(sp: StackAddr) -> StackAddr {
    let pages = query(sp.0);
    if pages.Protect & PAGE_GUARD == 0 {
        sp
    } else {
        StackAddr(pages.BaseAddress.addr() + pages.RegionSize)
    }
}

/// A reservation never grows.
pub(crate) fn grown_stack(_bounds: StackBounds, _sp: StackAddr) -> Option<StackBounds> {
    None
}

/// Only aarch64 and AddressSanitizer need it.
pub(crate) fn try_read(_addr: usize, _words: &mut [usize]) -> bool {
    false
}
