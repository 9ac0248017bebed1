//! Linux.

mod memory;

pub(crate) use memory::{CodeMemory, ZeroedWords, page_size};

unsafe extern "C" {
    pub(crate) fn __register_frame(first: *const u8);
    pub(crate) fn __deregister_frame(first: *const u8);
}

#[cfg(feature = "cranelift")]
pub(crate) fn dlsym(name: &str) -> Option<*const u8> {
    let name = std::ffi::CString::new(name).ok()?;
    // SAFETY: `name` is a C string that outlives the call.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    (!address.is_null()).then_some(address.cast_const().cast())
}

/// What perf's format asks for.
#[cfg(feature = "jitdump")]
pub(crate) mod perf {
    pub(crate) use memmap2::Mmap;

    pub(crate) const MACHINE: u16 =
        if cfg!(target_arch = "x86_64") { libc::EM_X86_64 } else { libc::EM_AARCH64 };

    pub(crate) fn map_marker(file: &std::fs::File, len: usize) -> std::io::Result<Mmap> {
        // SAFETY: the mapping is never read, so a change to the file cannot be observed.
        unsafe { memmap2::MmapOptions::new().len(len).map_exec(file) }
    }

    pub(crate) fn thread_id() -> u32 {
        // SAFETY: it has no preconditions.
        unsafe { libc::gettid() }.cast_unsigned()
    }

    /// Nanoseconds on the clock that `perf record -k mono` stamps its samples with.
    pub(crate) fn now() -> u64 {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `time` is writable. With a clock that every kernel has, the call cannot fail.
        unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
        time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
    }
}
