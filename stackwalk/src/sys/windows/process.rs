//! The process, which never forks, and the library that we may have been loaded in.

use std::sync::Once;
use windows_sys::Win32::System::LibraryLoader::{
    GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_PIN, GetModuleHandleExW,
};

/// It never changes.
#[inline]
pub fn forks() -> u32 {
    0
}

/// Makes `FreeLibrary` leave this library mapped: threads of the host's keep destructors of ours.
pub fn settle_in() {
    static PINNED: Once = Once::new();
    PINNED.call_once(|| {
        let flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN;
        // SAFETY: with the first flag, the name is only an address in the module.
        unsafe { GetModuleHandleExW(flags, (&raw const PINNED).cast(), &mut std::ptr::null_mut()) };
    });
}

pub(crate) struct InChild;

impl InChild {
    pub(crate) const fn new(_hook: extern "C" fn()) -> Self {
        Self
    }

    pub(crate) const fn around(_: extern "C" fn(), _: extern "C" fn(), _: extern "C" fn()) -> Self {
        Self
    }

    pub(crate) fn register(&self) {}
}
