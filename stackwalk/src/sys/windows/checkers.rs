//! Valgrind does not run here, and AddressSanitizer's fake stacks are not looked for.

use crate::sys::FakeFrame;

pub(crate) fn is_under_valgrind() -> bool {
    false
}

pub(crate) fn unreported<R>(read: impl FnOnce() -> R) -> R {
    read()
}

pub(crate) fn mark_defined(_copy: &mut [usize]) {}

pub(crate) fn has_fake_stacks() -> bool {
    false
}

pub(crate) fn fake_frame(_addr: usize) -> Option<FakeFrame> {
    None
}
