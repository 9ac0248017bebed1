//! The memory of one stack.
//!
//! ```text
//! low addresses                                          high addresses
//! | guard | given back after deep use       | probe | kept while pooled |
//!         ^ limit                                                       ^ base
//! ```

use std::ops::Range;

use stackwalk::{StackAddr, StackBounds};

use crate::Result;

/// A multiple of every supported page size, and the unit of all sizes here.
pub(crate) const GRANULE: usize = 64 << 10;

/// A guarded stack. Pages are only backed once they are touched.
pub(crate) struct StackMemory(backing::Backing);

impl StackMemory {
    /// Maps a stack of at least `size` bytes.
    pub(crate) fn map(size: usize) -> Result<Self> {
        backing::Backing::new(size.next_multiple_of(GRANULE)).map(Self)
    }

    /// The addresses that frames may use.
    #[inline]
    pub(crate) fn bounds(&self) -> StackBounds {
        let Range { start, end } = self.0.extent();
        StackBounds { low: StackAddr(start), high: StackAddr(end) }
    }

    /// Gives back the pages that a deep call chain touched. A stack that stayed shallow costs no
    /// system call. A chain that stepped over the probe without writing to it goes unnoticed, which
    /// wastes memory and nothing else.
    ///
    /// # Safety
    /// The stack holds no frames, and nobody else is using it.
    pub(crate) unsafe fn trim(&self) {
        static UNTOUCHED: [u8; 4096] = [0; _];
        let Range { start: limit, end: base } = self.0.extent();
        let kept = base - GRANULE;
        if kept == limit {
            return;
        }
        let probe = std::ptr::with_exposed_provenance(kept - UNTOUCHED.len());
        // SAFETY: at least a granule lies between `limit` and `kept`, and nobody writes to it now.
        if unsafe { std::slice::from_raw_parts::<u8>(probe, UNTOUCHED.len()) } != UNTOUCHED {
            // SAFETY: the caller promises that no frame is there.
            unsafe { release_pages(limit..kept) };
        }
    }

    /// Gives back every page.
    ///
    /// # Safety
    /// As for [`trim`](Self::trim).
    pub(crate) unsafe fn release(&self) {
        // SAFETY: the caller promises that no frame is there.
        unsafe { release_pages(self.0.extent()) };
    }
}

/// Returns whole pages to the system; they read as zeros afterwards. If the kernel refuses, as it
/// does for locked memory, they stay as they are.
///
/// # Safety
/// The pages belong to a private mapping of the caller's, and their content is dead.
pub(crate) unsafe fn release_pages(pages: Range<usize>) {
    if cfg!(not(loom)) {
        let start = std::ptr::with_exposed_provenance_mut(pages.start);
        // SAFETY: the caller's promise.
        unsafe { libc::madvise(start, pages.len(), libc::MADV_DONTNEED) };
    }
}

#[cfg(not(loom))]
mod backing {
    use std::io;
    use std::ops::Range;

    use memmap2::{Advice, MmapOptions, MmapRaw};

    use super::GRANULE;
    use crate::{Error, Result};

    /// Linux 6.13. Unlike `mprotect` it does not split the mapping, so neighbouring stacks merge
    /// into one and `vm.max_map_count` is no limit.
    const MADV_GUARD_INSTALL: libc::c_int = 102;

    pub(super) struct Backing(MmapRaw);

    impl Backing {
        pub(super) fn new(size: usize) -> Result<Self> {
            let stack = Self::unguarded(size)?;
            if !stack.install_guard() {
                stack.protect_guard()?;
            }
            Ok(stack)
        }

        pub(super) fn extent(&self) -> Range<usize> {
            let start = self.0.as_ptr().expose_provenance();
            start + GRANULE..start + self.0.len()
        }

        fn unguarded(size: usize) -> Result<Self> {
            let map = MmapOptions::new().len(GRANULE + size).stack().no_reserve_swap().map_anon();
            map.map(|map| Self(map.into()))
                .map_err(|cause| Error::StackRefused { call: "mmap", cause })
        }

        fn install_guard(&self) -> bool {
            // SAFETY: the granule is ours and holds nothing.
            let outcome =
                unsafe { libc::madvise(self.0.as_mut_ptr().cast(), GRANULE, MADV_GUARD_INSTALL) };
            // Emulators accept advice that they do not know, so success proves nothing.
            outcome == 0 && self.is_guarded()
        }

        fn protect_guard(&self) -> Result<()> {
            // Kernels this old may back a stack with a huge page. Those without them refuse.
            let _ = self.0.advise(Advice::NoHugePage);
            // SAFETY: the granule is ours and holds nothing.
            match unsafe { libc::mprotect(self.0.as_mut_ptr().cast(), GRANULE, libc::PROT_NONE) } {
                0 => Ok(()),
                _ => {
                    Err(Error::StackRefused { call: "mprotect", cause: io::Error::last_os_error() })
                }
            }
        }

        /// Has the kernel read the guard as a path, which is empty if it can be read at all.
        fn is_guarded(&self) -> bool {
            // SAFETY: the kernel checks the address. The raw call keeps libc from reading it.
            let outcome = unsafe {
                libc::syscall(libc::SYS_faccessat, libc::AT_FDCWD, self.0.as_ptr(), libc::F_OK)
            };
            outcome != 0 && io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT)
        }
    }

    #[cfg(test)]
    mod tests {
        use super::*;

        #[test]
        fn either_kind_of_guard_is_unreadable() {
            let fallback = Backing::unguarded(GRANULE).unwrap();
            assert!(!fallback.is_guarded());
            fallback.protect_guard().unwrap();
            assert!(fallback.is_guarded());
            assert!(Backing::new(GRANULE).unwrap().is_guarded());
        }

        #[test]
        fn guard_outlives_the_release_of_its_stack() {
            let stack = crate::stack::memory::StackMemory::map(GRANULE).unwrap();
            // SAFETY: nothing has run on it.
            unsafe { stack.release() };
            assert!(stack.0.is_guarded());
        }
    }
}

/// A model runs many thousands of times, and its frames are shallow.
#[cfg(loom)]
mod backing {
    use std::cell::UnsafeCell;
    use std::mem::MaybeUninit;
    use std::ops::Range;

    pub(super) struct Backing(Box<[MaybeUninit<UnsafeCell<u128>>]>);

    // SAFETY: this type never touches the bytes.
    unsafe impl Sync for Backing {}

    impl Backing {
        pub(super) fn new(size: usize) -> crate::Result<Self> {
            Ok(Self(Box::new_zeroed_slice(size / size_of::<u128>())))
        }

        pub(super) fn extent(&self) -> Range<usize> {
            let words = self.0.as_ptr_range();
            words.start.expose_provenance()..words.end.expose_provenance()
        }
    }
}
