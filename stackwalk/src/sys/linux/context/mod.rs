//! The registers of an interrupted thread.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod arch;
mod signal_stack;

pub(super) use arch::call_on_stack;
pub(crate) use signal_stack::SignalStack;

use super::is_under_valgrind;
use crate::addr::{CodeAddr, StackAddr};
use crate::sys::{Caller, words_in};
use std::fmt;
use std::ops::Range;

/// The registers of a thread at the instruction where a signal stopped it.
#[derive(Clone, Copy)]
pub struct Context<'a>(&'a libc::mcontext_t, &'a libc::stack_t);

impl<'a> Context<'a> {
    /// How many bytes below [`sp`](Self::sp) may hold live data.
    pub const RED_ZONE: usize = arch::RED_ZONE;

    /// # Safety
    ///
    /// `frame` must be the third argument of a signal handler that does not return during `'a`.
    pub(super) unsafe fn new(frame: *const libc::ucontext_t) -> Self {
        // SAFETY: the handler has not returned, and nothing writes to it.
        unsafe { Context(&(*frame).uc_mcontext, &(*frame).uc_stack) }
    }

    /// The address of the next instruction.
    pub fn pc(self) -> CodeAddr {
        CodeAddr(arch::pc(self.0))
    }

    /// The stack pointer.
    pub fn sp(self) -> StackAddr {
        StackAddr(arch::sp(self.0))
    }

    /// The lowest address of the stack that may hold live data.
    pub(crate) fn lowest_live(self) -> StackAddr {
        StackAddr(self.sp().0.saturating_sub(Self::RED_ZONE))
    }

    /// The frame pointer register. Code built without frame pointers keeps anything there.
    pub fn fp(self) -> StackAddr {
        StackAddr(arch::fp(self.0))
    }

    /// Where the caller of the interrupted function is recorded, if that function keeps a frame
    /// pointer in the usual way.
    ///
    /// # Safety
    ///
    /// The word at the stack pointer must be readable.
    pub(crate) unsafe fn caller(self) -> Caller {
        // SAFETY: the thread was running the code at its PC, so that code is mapped too.
        unsafe { arch::caller(self.0) }
    }

    /// The number and arguments of the system call that the thread makes again as the handler returns. If it was in
    /// none, these are whatever those registers hold.
    pub(super) fn restarted_call(self) -> (usize, [usize; 6]) {
        arch::system_call(self.0)
    }

    /// The thread's alternate stack, if it was running a handler there.
    pub(crate) fn signal_stack(self) -> Option<SignalStack> {
        SignalStack::new(self.1, self.sp(), Self::RED_ZONE)
    }

    /// Every word of the registers that the kernel has saved: the general ones, the PC, and the whole of the
    /// floating-point, vector, mask and matrix ones.
    pub fn registers(self) -> impl Iterator<Item = usize> + 'a {
        let whole = is_under_valgrind().then(|| self.whole_frame());
        // SAFETY: `new` was given a frame that lives for `'a`.
        let parts = whole.is_none().then(|| unsafe { arch::register_areas(self.0) });
        // SAFETY: each lies in that frame.
        whole.into_iter().chain(parts.into_iter().flatten()).flat_map(|it| unsafe { words_in(it) })
    }

    /// Valgrind keeps the vector registers in a part of the frame that has no fixed layout.
    fn whole_frame(self) -> Range<usize> {
        let start = std::ptr::from_ref(self.0).expose_provenance();
        match SignalStack::new(self.1, StackAddr(start), 0) {
            Some(alternate) if self.signal_stack().is_none() => start..alternate.frames.end.0,
            _ => start..self.lowest_live().0,
        }
    }
}

impl fmt::Debug for Context<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pc {}, sp {}, fp {}", self.pc(), self.sp(), self.fp())
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use crate::addr::StackAddr;
    use std::backtrace::Backtrace;

    #[test]
    fn unwinder_finds_the_caller_from_the_other_stack() {
        unsafe extern "C" fn trace(text: *mut ()) {
            // SAFETY: it is the argument below.
            unsafe { *text.cast::<String>() = Backtrace::force_capture().to_string() };
        }
        let (mut stack, mut text) = (vec![0_u128; 1 << 16], String::new());
        let sp = StackAddr(stack.as_mut_ptr_range().end.expose_provenance());
        // SAFETY: the memory is unused, and aligned.
        unsafe { super::call_on_stack(sp, trace, (&raw mut text).cast()) };
        assert!(text.contains("run_test"), "{text}");
    }
}
