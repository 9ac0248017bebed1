//! The system's unwinder, which panics, C++ exceptions and backtraces all use.

use super::check;
use crate::error::Error;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use windows_sys::Win32::System::Diagnostics::Debug::{
    IMAGE_RUNTIME_FUNCTION_ENTRY, RtlDeleteFunctionTable, RtlInstallFunctionTableCallback,
};

/// A `RUNTIME_FUNCTION`: where a function begins and ends, and where its `UNWIND_INFO` lies. Each counts from the start
/// of its table's code.
pub(crate) type RuntimeFunction = [u32; 3];

type Find = Box<dyn Fn(usize) -> *const RuntimeFunction + Send + Sync>;

/// Answers the unwinder for a range of code, until it is dropped.
pub(crate) struct FunctionTable(Box<Find>);

impl FunctionTable {
    /// # Safety
    /// `find` gives null, or a true entry for that address which lasts as long as any frame there. No frame is left in
    /// `code` when the result is dropped.
    pub(crate) unsafe fn install(code: Range<usize>, find: Find) -> Result<Self, Error> {
        unsafe extern "system" fn callback(
            pc: u64,
            find: *const c_void,
        ) -> *mut IMAGE_RUNTIME_FUNCTION_ENTRY {
            // SAFETY: it is the context given below.
            unsafe { (*find.cast::<Find>())(pc as usize) }.cast_mut().cast()
        }
        let table = Self(Box::new(find));
        let (start, len, find) =
            (code.start as u64, code.len() as u32, ptr::from_ref(&*table.0).cast());
        // SAFETY: the context lives until the table has been deleted.
        let done = unsafe {
            RtlInstallFunctionTableCallback(
                table.id(),
                start,
                len,
                Some(callback),
                find,
                ptr::null(),
            )
        };
        check("RtlInstallFunctionTableCallback", done).map(|()| table)
    }

    /// The two low bits tell the system that it is no array.
    fn id(&self) -> u64 {
        ptr::from_ref(&*self.0).addr() as u64 | 3
    }
}

impl Drop for FunctionTable {
    fn drop(&mut self) {
        // SAFETY: the id is only compared.
        unsafe { RtlDeleteFunctionTable(ptr::without_provenance(self.id() as usize)) };
    }
}
