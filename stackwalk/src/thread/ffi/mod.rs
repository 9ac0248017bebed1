//! A carrier's steps for callers that have neither closures nor panics. Only `exuvia-capi` uses it.

mod checked;
mod paired;

pub use super::switch::Misuse;
pub use checked::{
    Back, after_switch, before_switch, detach_thread, is_mounted, mount, suspending,
};
pub use checked::{check_local, check_running_in, pop_anchor, push_anchor};
pub use paired::Paired;

use super::blocking::in_younger_frame;
use crate::addr::StackAddr;
use crate::arch;

/// The stack pointer of a frame that holds every callee-saved register.
#[derive(Clone, Copy, Debug)]
pub struct Spilled(StackAddr);

/// Call it first of all, so that few bytes lie between that frame and the foreign caller's (rule 15).
#[inline(always)]
pub fn spilling<R>(work: impl FnOnce(Spilled) -> R) -> R {
    arch::with_registers_on_stack(|sp| in_younger_frame(|| work(Spilled(sp))))
}
