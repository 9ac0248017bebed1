//! The forms in which a caller may have the address of its code.

use super::function::Function;
use stackwalk::CodeAddr;

/// The address of some code, in whichever form you have it: a [function pointer](Function), a raw pointer, a `usize` or a
/// [`CodeAddr`]. Cast any other function pointer, such as one that takes a reference, with `as *const u8`.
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

impl<F: Function> Address for F {
    fn into_code_addr(self) -> CodeAddr {
        // SAFETY: `Function` is sealed, and only function pointers have it.
        unsafe { std::mem::transmute_copy::<F, *const ()>(&self) }.into_code_addr()
    }
}
