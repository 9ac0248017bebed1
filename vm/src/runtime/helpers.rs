//! The runtime as compiled code sees it: C functions of up to three words.

use std::slice;

use stackwalk::{Anchor, CodeAddr, StackAddr};

use super::arch::{self, Call, FallbackResult};
use super::{Fault, Guest, Outcome, builtins, interpreter};
use crate::program::{Builtin, Template, with_builtins};

pub(crate) trait Helper {
    /// # Safety
    ///
    /// The words must be what the helper's declaration says. Those it does not name are garbage.
    unsafe fn run(guest: &Guest, words: [i64; 3]) -> Outcome;
}

/// The address that compiled code calls to reach `H`.
pub(crate) fn shim<H: Helper>() -> usize {
    arch::shim::<H> as *const () as usize
}

/// A helper's value, and its third word again. A built-in has no use for that word, so its caller can leave a variable
/// there, and need not make room for it in every frame.
#[repr(C)]
pub(crate) struct Results {
    value: i64,
    third: i64,
}

/// Where every shim leads.
///
/// # Safety
///
/// As for [`Helper::run`], and `fp` and `return_slot` must be the calling frame's.
pub(crate) unsafe extern "C" fn from_compiled<H: Helper>(
    first: i64,
    second: i64,
    third: i64,
    guest: &Guest,
    fp: StackAddr,
    return_slot: StackAddr,
) -> Results {
    let anchor = Anchor::exit_through(fp, return_slot);
    // SAFETY: the shim read `fp` and `return_slot` from the calling frame, the translator passes
    // the words that `H` declares, and neither guest frames nor this one own anything.
    let value = unsafe {
        guest.anchored(&anchor, || {
            H::run(guest, [first, second, third]).unwrap_or_else(|fault| guest.raise(fault))
        })
    };
    Results { value, third }
}

/// Where the fallback leads: the function has no body, or one that the cache has cooled.
///
/// # Safety
///
/// `call` must hold as many arguments as its function takes, and `fp` and `return_slot` must be the
/// calling frame's.
pub(crate) unsafe extern "C" fn call_without_body(
    call: &Call<'_>,
    guest: &Guest,
    fp: StackAddr,
    return_slot: StackAddr,
) -> FallbackResult {
    // A stack's first call comes from Rust, and this anchor then leads to no frame.
    let anchor = Anchor::exit_through(fp, return_slot);
    // SAFETY: the fallback read the anchor from the calling frame, and all arities are checked.
    unsafe {
        guest.anchored(&anchor, || match guest.machine().code.body_for_call(call.function) {
            Some(body) => FallbackResult { value: 0, body },
            None => {
                let value = interpreter::run(guest, call.function, call.args());
                FallbackResult { value, body: CodeAddr(0) }
            }
        })
    }
}

macro_rules! helpers {
    ($($helper:ident($guest:pat, $($word:ident),*) => $body:expr;)*) => {$(
        pub(crate) struct $helper;

        impl Helper for $helper {
            #[inline(always)]
            unsafe fn run($guest: &Guest, [$($word,)* ..]: [i64; 3]) -> Outcome {
                $body
            }
        }
    )*};
}

helpers! {
    Safepoint(guest,) => guest.safepoint().map(|()| 0);
    StackOverflow(_,) => Err(Fault::StackOverflow);
    DivisionByZero(_,) => Err(Fault::DivisionByZero);
    Resolve(guest, handle, count) => {
        Ok(std::ptr::from_ref(guest.callee(handle, count as usize)?) as i64)
    };
    AssertionFailed(_, message) => {
        // SAFETY: the word is the address of a template, which the calling frame keeps alive.
        Err(Fault::other(unsafe { &*(message as *const Template) }.fill(&[])))
    };
    Print(guest, template, values) => {
        // SAFETY: the word is the address of a template, which the calling frame keeps alive.
        let template = unsafe { &*(template as *const Template) };
        // SAFETY: the calling frame holds a value for each gap.
        let values = unsafe { slice::from_raw_parts(values as *const i64, template.gaps()) };
        builtins::print(guest, template, values)
    };
    Spawn(guest, callee, args, count) => {
        // SAFETY: the calling frame holds that many arguments.
        let args = unsafe { slice::from_raw_parts(args as *const i64, count as usize) };
        builtins::spawn(guest, callee, args)
    };
    Cont(guest, callee, args, count) => {
        // SAFETY: the calling frame holds that many arguments.
        let args = unsafe { slice::from_raw_parts(args as *const i64, count as usize) };
        builtins::cont(guest, callee, args)
    };
}

macro_rules! builtin_helpers {
    ($($variant:ident $name:ident($($parameter:ident),*),)*) => {
        helpers! {$(
            $variant(guest, $($parameter),*) => {
                guest.switching(#[inline(always)] || builtins::$name(guest, $($parameter),*))
            };
        )*}

        pub(crate) fn builtin_shim(builtin: Builtin) -> usize {
            match builtin {
                $(Builtin::$variant => shim::<$variant>(),)*
            }
        }
    };
}
with_builtins!(builtin_helpers);
