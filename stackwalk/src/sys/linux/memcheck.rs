//! Valgrind's Memcheck. A conservative scan reads padding and dead slots on purpose, which it would report.

use super::arch::ask_valgrind;

const RUNNING_ON_VALGRIND: usize = 0x1001;
const CHANGE_ERROR_DISABLEMENT: usize = 0x1801;
const MAKE_MEMORY_DEFINED: usize = 0x4d43_0002;

#[inline]
pub(crate) fn is_under_valgrind() -> bool {
    ask_valgrind(&[RUNNING_ON_VALGRIND, 0, 0, 0, 0, 0]) != 0
}

/// Runs `read`, which does not unwind, with this thread's reports turned off.
#[inline]
pub(crate) fn unreported<R>(read: impl FnOnce() -> R) -> R {
    let disable = |by: isize| ask_valgrind(&[CHANGE_ERROR_DISABLEMENT, by as usize, 0, 0, 0, 0]);
    disable(1);
    let result = read();
    disable(-1);
    result
}

/// Says that a copy has values, whatever it was made from. The original stays as it was, so the host's own use of
/// an uninitialised variable is still reported.
#[inline]
pub(crate) fn mark_defined(copy: &mut [usize]) {
    let start = copy.as_mut_ptr().expose_provenance();
    ask_valgrind(&[MAKE_MEMORY_DEFINED, start, size_of_val(copy), 0, 0, 0]);
}
