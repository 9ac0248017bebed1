//! The functions that Cranelift calls by itself. In a static program the loader finds none.

use std::ffi::{c_int, c_void};

unsafe extern "C" {
    fn memcpy(to: *mut c_void, from: *const c_void, len: usize) -> *mut c_void;
    fn memmove(to: *mut c_void, from: *const c_void, len: usize) -> *mut c_void;
    fn memset(to: *mut c_void, byte: c_int, len: usize) -> *mut c_void;
    fn memcmp(left: *const c_void, right: *const c_void, len: usize) -> c_int;
}

pub(super) fn find(name: &str) -> Option<*const u8> {
    macro_rules! among {
        ($($declared:ident)*; $($function:ident)*) => {{
            // Only the addresses are taken, so the signatures do not matter.
            unsafe extern "C" { $(fn $function();)* }
            match name {
                $(stringify!($declared) => Some($declared as _),)*
                $(stringify!($function) => Some($function as _),)*
                _ => None,
            }
        }};
    }
    among!(memcpy memmove memset memcmp; ceil ceilf floor floorf trunc truncf nearbyint nearbyintf fma fmaf)
}
