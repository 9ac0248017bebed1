//! The unwinder that Rust's panics use: libgcc's, or LLVM's libunwind.

unsafe extern "C" {
    pub(crate) fn __register_frame(first: *const u8);
    pub(crate) fn __deregister_frame(first: *const u8);
    fn _Unwind_Find_FDE(pc: usize, bases: *mut [usize; 3]) -> *const u8;
}

/// The frame description that the unwinder would use at `pc`, or null.
pub(crate) fn find_frame(pc: usize) -> *const u8 {
    // SAFETY: `pc` is only compared, and `bases` has room for the three addresses that are written.
    unsafe { _Unwind_Find_FDE(pc, &mut [0; 3]) }
}
