//! Linux.

mod core_dump;
mod frames;
mod switch;

use std::io;
use std::ops::Range;

use corosensei::stack::valgrind::ValgrindStackRegistration;
use memmap2::{Advice, MmapOptions, MmapRaw};
use stackwalk::internal::keeping_errno;

pub(super) use self::core_dump::trim_core_dump;
pub(crate) use self::frames::for_each_frame;
pub(crate) use self::switch::{Context, Link};
use super::GRANULE;
use crate::error::{Error, Result};

pub(crate) const IS_MODEL: bool = false;

/// Linux 6.13. Unlike `mprotect` it does not split the mapping, so neighbouring stacks merge into
/// one and `vm.max_map_count` is no limit.
const MADV_GUARD_INSTALL: libc::c_int = 102;

/// Memory with a guard at its low end. Pages are only backed once they are touched.
pub(crate) struct GuardedStack {
    /// Otherwise Valgrind takes a switch to a neighbouring stack for a large frame.
    _registration: ValgrindStackRegistration,
    map: MmapRaw,
}

impl GuardedStack {
    pub(crate) fn map(size: usize) -> Result<Self> {
        keeping_errno(|| {
            let stack = Self::unguarded(size)?;
            if !stack.install_guard() {
                stack.protect_guard()?;
            }
            Ok(stack)
        })
    }

    pub(crate) fn extent(&self) -> Range<usize> {
        let start = self.map.as_ptr().expose_provenance();
        start + GRANULE..start + self.map.len()
    }

    /// Here any page of it can be touched at any time.
    pub(crate) fn commit_all(&mut self) -> Result<()> {
        Ok(())
    }

    /// Whether the page below `end` has been written.
    ///
    /// # Safety
    /// That page is the stack's, and nobody is using it.
    pub(crate) unsafe fn has_grown_past(&self, end: usize) -> bool {
        // SAFETY: the contracts are the same.
        unsafe { is_written(end - UNTOUCHED.len()..end) }
    }

    /// The same for the top of that page, where all but the largest frames would have left something.
    ///
    /// # Safety
    /// That page is the stack's, and nobody uses what lies below `sp`.
    #[inline]
    pub(crate) unsafe fn seems_grown_past(&self, end: usize, sp: usize) -> bool {
        // SAFETY: those bytes are below `sp`.
        sp < end || unsafe { is_written(end - 512..end) }
    }

    /// # Safety
    /// No frame has an address below `end`.
    pub(crate) unsafe fn release_below(&self, end: usize) {
        // SAFETY: the pages are ours, and dead.
        unsafe { release_pages(self.extent().start..end) };
    }

    /// # Safety
    /// No frame is younger than `sp`, and nothing will run on the stack again.
    pub(crate) unsafe fn release_for_good(&self, sp: usize) {
        // SAFETY: `sysconf` has no preconditions, and the pages before the one with `sp` are dead.
        unsafe { self.release_below(sp - sp % libc::sysconf(libc::_SC_PAGESIZE) as usize) };
    }

    fn unguarded(size: usize) -> Result<Self> {
        let map = MmapOptions::new().len(GRANULE + size).stack().no_reserve_swap().map_anon();
        let map = MmapRaw::from(map.map_err(|cause| stack_refused("mmap", cause))?);
        Ok(Self { _registration: ValgrindStackRegistration::new(map.as_mut_ptr(), map.len()), map })
    }

    fn install_guard(&self) -> bool {
        let guard = self.map.as_mut_ptr().cast();
        // SAFETY: the granule is ours and holds nothing.
        let outcome = unsafe { libc::madvise(guard, GRANULE, MADV_GUARD_INSTALL) };
        // Emulators accept advice that they do not know, so success proves nothing.
        outcome == 0 && self.is_guarded()
    }

    fn protect_guard(&self) -> Result<()> {
        // Kernels this old may back a stack with a huge page. Those without them refuse.
        let _ = self.map.advise(Advice::NoHugePage);
        // SAFETY: the granule is ours and holds nothing.
        match unsafe { libc::mprotect(self.map.as_mut_ptr().cast(), GRANULE, libc::PROT_NONE) } {
            0 => Ok(()),
            _ => Err(stack_refused("mprotect", io::Error::last_os_error())),
        }
    }

    /// Has the kernel read the guard as a path, which is empty if it can be read at all.
    fn is_guarded(&self) -> bool {
        let (call, guard) = (libc::SYS_faccessat, self.map.as_ptr());
        // SAFETY: the kernel checks the address. The raw call keeps libc from reading it.
        let outcome = unsafe { libc::syscall(call, libc::AT_FDCWD, guard, libc::F_OK) };
        outcome != 0 && io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT)
    }
}

static UNTOUCHED: [u8; 4096] = [0; _];

/// # Safety
/// The bytes are mapped, at most a page, and nobody writes to them now.
#[inline]
unsafe fn is_written(bytes: Range<usize>) -> bool {
    let start = std::ptr::with_exposed_provenance(bytes.start);
    // SAFETY: the caller vouches for them.
    unsafe { std::slice::from_raw_parts::<u8>(start, bytes.len()) != &UNTOUCHED[..bytes.len()] }
}

fn stack_refused(call: &'static str, cause: io::Error) -> Error {
    Error::StackRefused { call, cause, limits: name_stack_limits() }
}

/// Zeroed memory for a slab.
pub(crate) struct Chunk(MmapRaw);

impl Chunk {
    pub(crate) fn map(size: usize) -> Result<Self> {
        let map = MmapOptions::new().len(size).map_anon();
        let refused =
            |cause| Error::OutOfMemory { call: "mmap", cause, limits: name_mapping_limits() };
        map.map(|map| Self(map.into())).map_err(refused)
    }

    pub(crate) fn start(&self) -> usize {
        self.0.as_ptr().expose_provenance()
    }

    /// Kernels without huge pages refuse the advice.
    pub(crate) fn prefer_huge_pages(&self, pages: Range<usize>) {
        let offset = pages.start - self.start();
        let _ = keeping_errno(|| self.0.advise_range(Advice::HugePage, offset, pages.len()));
    }
}

/// Returns whole pages to the system; they read as zeros afterwards. If the kernel refuses, as it
/// does for locked memory, they stay as they are.
///
/// # Safety
/// The pages belong to a stack or chunk of the caller's, and their content is dead.
pub(crate) unsafe fn release_pages(pages: Range<usize>) {
    let start = std::ptr::with_exposed_provenance_mut(pages.start);
    // SAFETY: both kinds of mapping are private, so this zeroes dead bytes and nothing else.
    keeping_errno(|| unsafe { libc::madvise(start, pages.len(), libc::MADV_DONTNEED) });
}

/// `ulimit -v` and `ulimit -d`. A stack counts against both in full, touched or not.
fn mapping_limits() -> [usize; 2] {
    [libc::RLIMIT_AS, libc::RLIMIT_DATA].map(|resource| {
        let mut limit =
            libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
        // SAFETY: it writes only to `limit`, which says "no limit" if the call fails.
        unsafe { libc::getrlimit(resource, &raw mut limit) };
        limit.rlim_cur as usize
    })
}

/// The most bytes that the process may map for stacks and data.
pub(crate) fn mapping_limit() -> usize {
    let [address_space, data] = mapping_limits();
    address_space.min(data)
}

/// What to blame for a refused mapping.
pub(crate) fn name_mapping_limits() -> &'static str {
    name_stack_limits().trim_start_matches("vm.max_map_count and by ")
}

fn name_stack_limits() -> &'static str {
    match mapping_limits() {
        [_, usize::MAX] => "vm.max_map_count and by the address space (ulimit -v)",
        [usize::MAX, _] => "vm.max_map_count and by the data limit (ulimit -d)",
        _ => "vm.max_map_count and by the address space (ulimit -v) and the data limit (ulimit -d)",
    }
}

pub(crate) fn physical_memory() -> Option<usize> {
    // SAFETY: `sysconf` has no preconditions.
    let setting = |name| usize::try_from(unsafe { libc::sysconf(name) }).ok();
    setting(libc::_SC_PHYS_PAGES)?.checked_mul(setting(libc::_SC_PAGESIZE)?)
}

/// The `errno` of the thread that made it.
pub(crate) struct Errno(*mut libc::c_int);

impl Errno {
    pub(crate) fn of_this_thread() -> Self {
        // SAFETY: it has no preconditions.
        Self(unsafe { libc::__errno_location() })
    }

    #[inline]
    pub(crate) fn get(&self) -> i32 {
        // SAFETY: it lasts as long as the thread, which `self` cannot leave.
        unsafe { self.0.read() }
    }

    #[inline]
    pub(crate) fn set(&self, value: i32) {
        // SAFETY: as in `get`.
        unsafe { self.0.write(value) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_kind_of_guard_is_unreadable() {
        let fallback = GuardedStack::unguarded(GRANULE).unwrap();
        assert!(!fallback.is_guarded());
        fallback.protect_guard().unwrap();
        assert!(fallback.is_guarded());
        assert!(GuardedStack::map(GRANULE).unwrap().is_guarded());
    }

    #[test]
    fn guard_outlives_the_release_of_its_stack() {
        let stack = GuardedStack::map(GRANULE).unwrap();
        // SAFETY: nothing has run on it.
        unsafe { release_pages(stack.extent()) };
        assert!(stack.is_guarded());
    }
}
