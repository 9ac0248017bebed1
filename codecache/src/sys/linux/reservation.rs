//! Addresses that are set aside for data, and the address that a cache should lie near.

use super::views::{View, WRITABLE};
use crate::error::Error;
use std::ffi::CStr;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Private memory, which cannot be touched until it is committed. Each range below is of whole pages, as offsets.
pub(crate) struct Reservation(View);

impl Reservation {
    /// At `hint` if that is vacant and not zero.
    pub(in crate::sys) fn new(hint: usize, len: usize) -> Option<Self> {
        View::inaccessible(hint, len).ok().map(Self)
    }

    pub(in crate::sys) fn start(&self) -> usize {
        self.0.start
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len
    }

    pub(crate) fn commit(&self, pages: Range<usize>) -> Result<(), Error> {
        // SAFETY: it forbids nothing.
        unsafe { self.0.protect(pages, WRITABLE) }
    }

    /// Gives committed pages back to the system, and says whether they now read as zeros. After an error they cannot be used again.
    ///
    /// # Safety
    /// Nothing uses them.
    pub(crate) unsafe fn reset(&self, pages: Range<usize>) -> Result<bool, Error> {
        // SAFETY: no byte that is in use is lost.
        Ok(unsafe { self.0.advise(pages, libc::MADV_DONTNEED) }.is_ok())
    }
}

/// Whether Exuvia is a shared library of its own. Relaxed: the loader orders it before any other use of that library.
static IS_ON_ITS_OWN: AtomicBool = AtomicBool::new(false);

/// Asking takes the loader's lock, which a thread that makes a cache may be in no position to wait for.
#[used]
#[unsafe(link_section = ".init_array")]
static ASK_AT_LOAD: extern "C" fn() = {
    extern "C" fn ask_at_load() {
        // SAFETY: `dladdr` fills in `info`, whose name is a C string for as long as this code is loaded.
        let path = unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(ask_at_load as *const libc::c_void, &mut info);
            if info.dli_fname.is_null() { c"" } else { CStr::from_ptr(info.dli_fname) }
        };
        let name = path.to_bytes().rsplit(|&byte| byte == b'/').next();
        IS_ON_ITS_OWN.store(name.is_some_and(|it| it.starts_with(b"libexuvia.so")), Relaxed);
    }
    ask_at_load
};

/// An address in the program or library that Exuvia is linked into. Exuvia's own shared library stands for the program.
pub(crate) fn host_code() -> usize {
    match IS_ON_ITS_OWN.load(Relaxed) {
        // SAFETY: it only reads a constant of the process.
        true => unsafe { libc::getauxval(libc::AT_ENTRY) as usize },
        false => (host_code as *const ()).addr(),
    }
}
