//! Addresses that are set aside for data, and the address that a cache should lie near.

use super::views::{View, WRITABLE};
use crate::error::Error;
use std::ffi::CStr;
use std::ops::Range;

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

/// An address in the program or library that Exuvia is linked into. Exuvia's own shared library stands for the program.
pub(crate) fn host_code() -> usize {
    let here = host_code as *const libc::c_void;
    // SAFETY: `dladdr` fills in `info`, whose name is a C string for as long as this code is loaded.
    let is_on_its_own = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(here, &mut info) != 0 && !info.dli_fname.is_null() && {
            let path = CStr::from_ptr(info.dli_fname).to_bytes();
            path.rsplit(|&byte| byte == b'/')
                .next()
                .is_some_and(|it| it.starts_with(b"libexuvia.so"))
        }
    };
    // SAFETY: it only reads a constant of the process.
    if is_on_its_own { unsafe { libc::getauxval(libc::AT_ENTRY) as usize } } else { here.addr() }
}
