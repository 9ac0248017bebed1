//! The types that an entry can have.

use super::address::Address;
use stackwalk::CodeAddr;

/// The type of an entry that only other machine code calls, through its
/// [cell](crate::Entry::cell).
#[derive(Debug)]
pub enum Untyped {}

/// A function pointer type that Rust can [call](crate::Entry::call) through an entry:
/// `extern "C" fn`, or on x86-64 `extern "sysv64" fn` or `extern "win64" fn`, or their `-unwind` forms,
/// with up to eight arguments. [`call!`](crate::call) takes every other, such as those with a reference among
/// their arguments.
pub trait Function: sealed::Sealed {
    /// Its arguments, as a tuple.
    type Args;
    /// Its result.
    type Output;

    #[doc(hidden)]
    unsafe fn call(code: CodeAddr, args: Self::Args) -> Self::Output;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! function {
    ($abi:literal as $unwinding:literal; $($arg:ident)*) => {
        impl<R, $($arg),*> sealed::Sealed for extern $abi fn($($arg),*) -> R {}

        impl<R, $($arg),*> Address for extern $abi fn($($arg),*) -> R {
            fn into_code_addr(self) -> CodeAddr {
                CodeAddr(self as usize)
            }
        }

        impl<R, $($arg),*> Address for unsafe extern $abi fn($($arg),*) -> R {
            fn into_code_addr(self) -> CodeAddr {
                CodeAddr(self as usize)
            }
        }

        impl<R, $($arg),*> Function for extern $abi fn($($arg),*) -> R {
            type Args = ($($arg,)*);
            type Output = R;

            #[inline(always)]
            #[allow(non_snake_case)]
            unsafe fn call(code: CodeAddr, ($($arg,)*): Self::Args) -> R {
                let code = std::ptr::with_exposed_provenance::<()>(code.0);
                // SAFETY: publishing promised a function of this type there (contract 1). It is called
                // as one that may unwind, or the compiler would leave out the caller's destructors.
                let code: extern $unwinding fn($($arg),*) -> R = unsafe { std::mem::transmute(code) };
                code($($arg),*)
            }
        }
    };
}

macro_rules! functions {
    ($($first:ident $($rest:ident)*)?) => {
        function!("C" as "C-unwind"; $($first $($rest)*)?);
        function!("C-unwind" as "C-unwind"; $($first $($rest)*)?);
        #[cfg(target_arch = "x86_64")]
        const _: () = {
            function!("sysv64" as "sysv64-unwind"; $($first $($rest)*)?);
            function!("sysv64-unwind" as "sysv64-unwind"; $($first $($rest)*)?);
            function!("win64" as "win64-unwind"; $($first $($rest)*)?);
            function!("win64-unwind" as "win64-unwind"; $($first $($rest)*)?);
        };
        $(functions!($($rest)*);)?
    };
}

functions!(A B C D E F G H);

/// # Safety
/// `F` is a function pointer type, and such a function lies at `code`.
#[inline(always)]
pub(super) unsafe fn pointer_to<F: Copy>(code: CodeAddr) -> F {
    const { assert!(size_of::<F>() == size_of::<usize>(), "the entry's type is no function pointer") };
    // SAFETY: the caller vouches for it.
    unsafe { std::mem::transmute_copy(&std::ptr::with_exposed_provenance::<()>(code.0)) }
}
