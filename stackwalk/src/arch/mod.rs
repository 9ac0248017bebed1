//! What differs between architectures. On both, a frame pointer points at a frame record:
//!
//! ```text
//!            | older frames           |
//!   fp + 8   | return address         |
//!   fp       | caller's frame pointer |
//!            | younger frames         |
//! ```

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(not(target_arch = "aarch64"), path = "x86_64.rs")]
mod imp;

use crate::addr::StackAddr;
pub(crate) use imp::*;
pub use imp::{ends_with_call, has_shadow_stack, prefetch};
use std::arch::asm;
use std::mem::MaybeUninit;

/// The two callee-saved registers that the compiler cannot be made to spill.
pub(crate) type Registers = [usize; 2];

/// Runs `work` from a frame that holds every callee-saved register, and gives it that frame's
/// stack pointer (rule 15).
#[inline(always)]
pub(crate) fn with_registers_on_stack<R>(work: impl FnOnce(StackAddr) -> R) -> R {
    let mut spill = Spill { registers: MaybeUninit::uninit(), seal: MaybeUninit::uninit() };
    let sp = save_registers(&mut spill.registers);
    store_inverted(&mut spill.seal, sp.0);
    let result = work(sp);
    // SAFETY: it does nothing. Without it, their place would be reused while `work` runs.
    unsafe {
        asm!("/* {} */", in(reg) &raw const spill, options(readonly, nostack, preserves_flags))
    };
    result
}

#[repr(C)]
struct Spill {
    /// The frame pointer is the last.
    registers: MaybeUninit<Registers>,
    /// The inverse of the frame's stack pointer, by which they can be told from its other words.
    seal: MaybeUninit<usize>,
}

/// The frame pointer that [`with_registers_on_stack`] has put among `words`, as it gave `sp`.
pub(crate) fn spilled_frame_pointer(
    sp: StackAddr,
    words: impl IntoIterator<Item = usize>,
) -> Option<StackAddr> {
    let mut last = 0;
    // Inverting `sp` instead would leave a second seal on our own stack.
    words.into_iter().find_map(|word| {
        let before = std::mem::replace(&mut last, word);
        (word ^ sp.0 == usize::MAX).then_some(StackAddr(before))
    })
}

/// Calls `function` where no optimisation can inline it, or merge the call with another.
#[inline(always)]
pub(crate) fn call_opaquely<R>(mut function: extern "C" fn() -> R) -> R {
    // SAFETY: it does nothing.
    unsafe { asm!("/* {} */", inout(reg) function, options(nostack, preserves_flags)) };
    function()
}

impl StackAddr {
    /// The caller's stack pointer.
    #[inline(always)]
    pub fn of_caller() -> Self {
        stack_pointer()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    #[test]
    fn words_are_copied_and_no_others() {
        let from: [usize; 40] = std::array::from_fn(|at| at + 1);
        for count in 0..=38 {
            let mut to = [0; 40];
            // SAFETY: both have that many words after their first.
            unsafe {
                super::copy_words(
                    from[1..].as_ptr().expose_provenance(),
                    to[1..].as_mut_ptr(),
                    count,
                )
            };
            assert_eq!(to, from.map(|word| if (2..count + 2).contains(&word) { word } else { 0 }));
        }
    }

    /// Only Linux on x86-64 says so, and the tests are built for a shadow stack nowhere else.
    #[test]
    fn shadow_stack_is_found_if_the_system_says_that_there_is_one() {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
        let features = status.lines().find(|line| line.starts_with("x86_Thread_features:"));
        assert_eq!(super::has_shadow_stack(), features.is_some_and(|line| line.contains("shstk")));
    }
}
