//! The forms in which a caller may have the address of its code.

use stackwalk::CodeAddr;

/// The address of some code, in whichever form you have it: a raw pointer, a `usize`, a [`CodeAddr`], or an
/// `extern` [function pointer](crate::Function), safe or `unsafe`.
///
/// Rust cannot give one trait to all the function pointers that take references. Cast such a one, or one with more than
/// eight arguments, with `as *const u8`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be taken as the address of code",
    note = "if it is a function pointer, cast it with `as *const u8`"
)]
pub trait Address {
    /// The same address, as the cache's own results give it.
    fn into_code_addr(self) -> CodeAddr;
}

impl Address for CodeAddr {
    fn into_code_addr(self) -> CodeAddr {
        self
    }
}

impl Address for usize {
    fn into_code_addr(self) -> CodeAddr {
        CodeAddr(self)
    }
}

impl<T> Address for *const T {
    fn into_code_addr(self) -> CodeAddr {
        CodeAddr(self.addr())
    }
}

impl<T> Address for *mut T {
    fn into_code_addr(self) -> CodeAddr {
        CodeAddr(self.addr())
    }
}
