//! Addresses that are set aside for data, and the address that a cache should lie near.

use super::check;
use crate::error::Error;
use std::ops::Range;
use std::ptr;
use windows_sys::Win32::System::LibraryLoader::GetModuleHandleA;
use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEM_DECOMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_NOACCESS, PAGE_READWRITE,
    VirtualAlloc, VirtualFree,
};

pub(crate) struct Reservation {
    start: usize,
    len: usize,
}

impl Reservation {
    pub(in crate::sys) fn new(hint: usize, len: usize) -> Option<Self> {
        // SAFETY: it fails if any of the addresses is in use.
        let start =
            unsafe { VirtualAlloc(ptr::without_provenance(hint), len, MEM_RESERVE, PAGE_NOACCESS) };
        (!start.is_null()).then(|| Self { start: start.expose_provenance(), len })
    }

    pub(in crate::sys) fn start(&self) -> usize {
        self.start
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn commit(&self, pages: Range<usize>) -> Result<(), Error> {
        let first = self.at(pages.start).as_ptr().cast();
        // SAFETY: the pages are ours.
        let start = unsafe { VirtualAlloc(first, pages.len(), MEM_COMMIT, PAGE_READWRITE) };
        check("VirtualAlloc", !start.is_null())
    }

    /// # Safety
    /// Nothing uses the pages.
    pub(crate) unsafe fn reset(&self, pages: Range<usize>) -> Result<bool, Error> {
        // SAFETY: no byte that is in use is lost.
        let done =
            unsafe { VirtualFree(self.at(pages.start).as_ptr().cast(), pages.len(), MEM_DECOMMIT) };
        if done == 0 { Ok(false) } else { self.commit(pages).map(|()| true) }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: the addresses are ours, and are not used again.
        unsafe { VirtualFree(self.at(0).as_ptr().cast(), 0, MEM_RELEASE) };
    }
}

pub(crate) fn host_code() -> usize {
    // SAFETY: it takes a C string, or null for the program. A module's handle is its first address.
    let module = |name: *const u8| unsafe { GetModuleHandleA(name) }.addr();
    let is_on_its_own =
        [c"exuvia.dll", c"exuvia_capi.dll"].iter().any(|it| module(it.as_ptr().cast()) != 0);
    if is_on_its_own { module(ptr::null()) } else { (host_code as *const ()).addr() }
}
