//! The crossings between Rust and compiled code, one file per architecture.
//!
//! Compiled code keeps the running stack's [`Guest`](crate::runtime::Guest) in Cranelift's pinned
//! register. That register is callee-saved in the C convention, so helpers and stack switches
//! preserve it. A guest function takes as many of a [`Call`]'s words as it needs, in the C
//! argument registers.
//!
//! | item | direction | job |
//! | --- | --- | --- |
//! | `enter` | Rust to guest | the first call on a stack; records where `escape` lands |
//! | `call` | Rust to guest | any later call |
//! | `escape` | | drops every frame younger than `enter` |
//! | `shim` | guest to Rust | tells a helper which frame called it |
//! | `preserving_shim` | guest to Rust | the same, keeping every register |
//! | `fallback` | guest to Rust | what an entry holds when it has no body |
//!
//! The cache supplies the landing, and could supply every way into Rust as an exit. These stay by hand for speed and
//! size. `shim` is four instructions and no frame on x86-64, where an exit is about a hundred and puts a frame on each
//! parked stack. A poll that kept no registers would make every frame of a recursion larger. And Rust can neither set
//! the pinned register, call a convention with no callee-saved registers, nor drop frames without unwinding them.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod native;

pub(crate) use native::{
    Escape, GUEST_CONVENTION, call, enter, escape, fallback, patch_epilogues, preserving_shim, shim,
};

use stackwalk::CodeAddr;

use crate::program::Function;

/// A function with more parameters than this gets one pointer to its arguments instead.
pub(crate) const REGISTER_ARGS: usize = 5;

pub(crate) const ARGUMENT_REGISTERS: usize = 1 + REGISTER_ARGS;

/// The argument registers at a call of a guest function.
#[repr(C)]
pub(crate) struct Call<'a> {
    /// Bodies ignore this. It tells the fallback, which all entries share, what was called.
    pub(crate) function: &'a Function,
    words: [i64; REGISTER_ARGS],
}

impl<'a> Call<'a> {
    #[inline(always)]
    pub(crate) fn new(function: &'a Function, args: &'a [i64]) -> Self {
        let mut words = Self::first_words(args);
        if args.len() > REGISTER_ARGS {
            words[0] = args.as_ptr() as i64;
        }
        Self { function, words }
    }

    /// As many of `args` as fit in registers, padded with zeros.
    #[inline(always)]
    pub(crate) fn first_words(args: &[i64]) -> [i64; REGISTER_ARGS] {
        std::array::from_fn(|index| args.get(index).copied().unwrap_or(0))
    }

    /// # Safety
    ///
    /// The call must have been made with as many arguments as the function takes.
    pub(crate) unsafe fn args(&self) -> &[i64] {
        let arity = self.function.arity;
        self.words.get(..arity).unwrap_or_else(|| {
            // SAFETY: the caller's frame holds the arguments for the length of the call.
            unsafe { std::slice::from_raw_parts(self.words[0] as *const i64, arity) }
        })
    }
}

/// How the fallback goes on: into `body` with the same arguments, or if that is 0, back to the
/// caller with `value`.
#[repr(C)]
pub(crate) struct FallbackResult {
    pub(crate) value: i64,
    pub(crate) body: CodeAddr,
}
