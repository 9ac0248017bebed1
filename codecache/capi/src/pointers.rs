//! What C passes by pointer.

use crate::failure::{Result, bad_argument};
use crate::handle::{Handle, Object};
use std::ffi::{CStr, c_char, c_void};
use std::{ptr, slice};

/// cbindgen knows it by name.
pub(crate) type size_t = usize;

/// What C has as `T *`, for a result. It is null or can be written.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    #[inline(always)]
    pub(crate) fn set(&self, value: T) {
        if !self.0.is_null() {
            // SAFETY: C has given it for this.
            unsafe { self.0.write(value) };
        }
    }
}

impl<T: Object> Out<Handle<T>> {
    /// Gives C a new object, or else null.
    #[inline]
    pub(crate) fn make(&self, make: impl FnOnce() -> Result<T>) -> Result {
        required(!self.0.is_null(), "the place for the new handle")?;
        self.set(Handle::NULL);
        Handle::new(make()?).map(|handle| self.set(handle))
    }
}

#[inline(always)]
pub(crate) fn required(is_given: bool, what: &str) -> Result {
    given(is_given.then_some(()), what)
}

#[inline(always)]
pub(crate) fn given<T>(value: Option<T>, what: &str) -> Result<T> {
    #[cold]
    #[inline(never)]
    fn missing(what: &str) -> crate::failure::Failed {
        bad_argument(format_args!("{what} is null"))
    }
    value.ok_or_else(|| missing(what))
}

/// # Safety
/// Unless it is null, `first` points at `count` values that do not change during the call.
pub(crate) unsafe fn list<'a, T>(first: *const T, count: usize, what: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    } else if count > isize::MAX as usize / size_of::<T>() {
        return Err(bad_argument(format_args!("{what} cannot have {count} items")));
    }
    // SAFETY: it is not null.
    required(!first.is_null(), what).map(|()| unsafe { slice::from_raw_parts(first, count) })
}

/// # Safety
/// Unless it is null, `start` is a C string that does not change during the call.
pub(crate) unsafe fn text<'a>(start: *const c_char, what: &str) -> Result<Option<&'a str>> {
    // SAFETY: it is not null.
    let text = (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }.to_str());
    text.transpose().map_err(|_| bad_argument(format_args!("{what} is not UTF-8")))
}

/// A word of the embedder's, which the header says that any thread may be given.
#[derive(Clone, Copy)]
pub(crate) struct Data(usize);

impl Data {
    pub(crate) fn new(pointer: *mut c_void) -> Self {
        Self(pointer.expose_provenance())
    }

    pub(crate) fn get(self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.0)
    }
}

/// Writes `value` over a struct that C knows as `size` bytes long, and zeroes any more that it has.
///
/// # Safety
/// Unless it is null, that many bytes can be written at `to`.
pub(crate) unsafe fn write_sized<T>(to: *mut T, size: usize, value: T) -> Result {
    check_size(to, size)?;
    // SAFETY: both lengths are within `size`, and the second is within `value`.
    unsafe {
        to.cast::<u8>().write_bytes(0, size);
        to.cast::<u8>()
            .copy_from_nonoverlapping((&raw const value).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

/// Reads settings that begin with their size. Those that C does not know keep their defaults.
///
/// # Safety
/// Unless it is null, `from` points at that many bytes, which `write_sized` has filled.
pub(crate) unsafe fn read_sized<T: Default>(from: *const T) -> Result<T> {
    let mut settings = T::default();
    // SAFETY: the size comes first.
    if let Some(&size) = unsafe { from.cast::<usize>().as_ref() } {
        check_size(from, size)?;
        let known = size.min(size_of::<T>());
        // SAFETY: both parts are within `size`, and the first ends between two fields.
        let unknown = unsafe {
            (&raw mut settings).cast::<u8>().copy_from_nonoverlapping(from.cast(), known);
            slice::from_raw_parts(from.cast::<u8>().add(known), size - known)
        };
        if unknown.iter().any(|&byte| byte != 0) {
            return Err(bad_argument("a setting is newer than this library"));
        }
    }
    Ok(settings)
}

fn check_size<T>(pointer: *const T, size: usize) -> Result {
    const MOST: usize = 4096;
    required(!pointer.is_null(), "the struct")?;
    let is_possible = (1..=MOST).contains(&size) && size.is_multiple_of(align_of::<T>());
    let refusal = || {
        format!("no such struct has {size} bytes: pass its sizeof, and initialise settings first")
    };
    is_possible.then_some(()).ok_or_else(|| bad_argument(refusal()))
}
