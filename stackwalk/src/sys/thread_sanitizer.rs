//! ThreadSanitizer's runtime, in a program that has one.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Relaxed: whoever is given a handle has been ordered after the call that made it.
static SEES_ONLY_THE_HOST: AtomicBool = AtomicBool::new(false);

/// Its functions. The first two take any address, which names a clock.
#[repr(C)]
pub(crate) struct ThreadSanitizer {
    pub(crate) acquire: extern "C" fn(usize),
    pub(crate) release: extern "C" fn(usize),
    pub(crate) begin_ignoring: extern "C" fn(),
    pub(crate) end_ignoring: extern "C" fn(),
}

/// Weak references, which stable Rust can make only in assembly.
#[cfg(target_os = "linux")]
static TABLE: &[usize; 4] = {
    unsafe extern "C" {
        safe static exuvia_thread_sanitizer: [usize; 4];
    }
    &exuvia_thread_sanitizer
};

#[cfg(target_os = "linux")]
std::arch::global_asm!(
    ".ifndef exuvia_thread_sanitizer",
    ".pushsection .data.rel.ro.exuvia_thread_sanitizer, \"aw\", %progbits",
    ".balign 8",
    ".weak exuvia_thread_sanitizer",
    ".hidden exuvia_thread_sanitizer",
    "exuvia_thread_sanitizer:",
    ".irp name, acquire, release, ignore_thread_begin, ignore_thread_end",
    ".weak __tsan_\\name",
    ".8byte __tsan_\\name",
    ".endr",
    ".popsection",
    ".endif",
);

#[cfg(not(target_os = "linux"))]
static TABLE: &[usize; 4] = &[0; 4];

impl ThreadSanitizer {
    /// Whether the program is instrumented and this library is not.
    #[inline(always)]
    pub(crate) fn sees_only_the_host() -> bool {
        SEES_ONLY_THE_HOST.load(Relaxed)
    }

    pub(crate) fn note_uninstrumented_library(&self) {
        SEES_ONLY_THE_HOST.store(true, Relaxed);
    }

    #[inline]
    pub(crate) fn get() -> Option<&'static Self> {
        // SAFETY: the table has these functions in this order, and none of them is null.
        (!TABLE.contains(&0)).then(|| unsafe { &*std::ptr::from_ref(TABLE).cast() })
    }
}
