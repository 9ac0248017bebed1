//! A thread that runs a handler on its alternate stack has live frames on two stacks.
//!
//! ```text
//!   the stack that it was on          the alternate stack
//!   older   | ...           |         | the kernel's frame |  whose stack pointer says where the other ends
//!   younger | ...           | <-----  | the handler        |
//! ```

use super::arch;
use crate::addr::{StackAddr, StackBounds, WORD};
use crate::arch::read_word;
use crate::sys::native::Process;
use crate::sys::{PROBE_STEP, is_readable, mark_defined, unreported};
use libc::{mcontext_t, stack_t, ucontext_t};
use std::mem::{self, offset_of};
use std::ops::Range;

/// The alternate stack of a thread that is on it, and is the caller or is stopped.
pub(crate) struct SignalStack {
    /// Its live part.
    pub(crate) frames: Range<StackAddr>,
    low: usize,
}

impl SignalStack {
    /// The caller's, if `sp` is on it. It makes a system call.
    pub(crate) fn of_caller(sp: StackAddr) -> Option<Self> {
        // SAFETY: all zeros is a valid `stack_t`, and the call only fills it in.
        let stack = unsafe {
            let mut stack: stack_t = mem::zeroed();
            libc::sigaltstack(std::ptr::null(), &mut stack);
            stack
        };
        Self::new(&stack, sp, 0)
    }

    pub(super) fn new(stack: &stack_t, sp: StackAddr, red_zone: usize) -> Option<Self> {
        let (low, high) = (stack.ss_sp.addr(), stack.ss_sp.addr() + stack.ss_size);
        let youngest = sp.0.saturating_sub(red_zone).max(low).next_multiple_of(WORD);
        let frames = StackAddr(youngest)..StackAddr(high & !(WORD - 1));
        (low < sp.0 && sp.0 <= high).then_some(Self { frames, low })
    }

    /// Where the live part of the stack with these bounds begins, if the thread came here from that one.
    ///
    /// The frame of an earlier signal, of another size, may have been left here too. So the youngest place counts.
    pub(crate) fn interrupted_in(&self, bounds: StackBounds) -> Option<StackAddr> {
        let mut places = self.interrupted_at().map(|sp| live_part(bounds, sp));
        let oldest = places.next()??;
        Some(places.flatten().fold(oldest, StackAddr::min))
    }

    /// The stack pointer in each of the kernel's frames that has come from another stack, oldest first. Such a frame
    /// has no link, and names this stack.
    pub(crate) fn interrupted_at(&self) -> impl Iterator<Item = StackAddr> {
        const STACK: usize = offset_of!(ucontext_t, uc_stack);
        const MACHINE: usize = offset_of!(ucontext_t, uc_mcontext);
        const FIELDS: [usize; 4] = [
            offset_of!(ucontext_t, uc_link),
            STACK + offset_of!(stack_t, ss_sp),
            STACK + offset_of!(stack_t, ss_size),
            MACHINE + arch::SP_OFFSET,
        ];
        let (start, end) = (self.frames.start.0, self.frames.end.0);
        let frames = (start..end.saturating_sub(MACHINE + size_of::<mcontext_t>())).step_by(WORD);
        frames.rev().filter_map(move |frame| {
            // SAFETY: they lie in the live part, which does not change.
            let mut words = unreported(|| FIELDS.map(|field| unsafe { read_word(frame + field) }));
            mark_defined(&mut words);
            let [link, low, size, sp] = words;
            let is_frame =
                link == 0 && low == self.low && low.wrapping_add(size) & !(WORD - 1) == end;
            (is_frame && !(low..=end).contains(&sp)).then_some(StackAddr(sp))
        })
    }
}

impl Process {
    /// Whether `sp` is on an alternate stack that ends by `end`, as the kernel's frame there shows. That
    /// has no link, and then the start, the flags and the size of a stack that has both it and `sp`.
    pub(crate) fn is_in_handler(&self, sp: StackAddr, end: StackAddr) -> bool {
        const SS_AUTODISARM: libc::c_int = 1 << 31;

        let (mut last, mut at, mut is_found) = ([usize::MAX; 4], sp.0, false);
        self.read(StackBounds { low: sp, high: end }, |words| {
            for &word in words {
                (last, at) = ([last[1], last[2], last[3], word], at + WORD);
                let [link, low, flags, size] = last;
                is_found |= link == 0
                    && (size..sp.0).contains(&low)
                    && flags as libc::c_int & !(libc::SS_ONSTACK | SS_AUTODISARM) == 0
                    && (at + size_of::<mcontext_t>()..=end.0).contains(&(low + size));
            }
        });
        is_found
    }
}

/// The handler may be that of an overflow, and `sp` then lies in the guard.
fn live_part(bounds: StackBounds, sp: StackAddr) -> Option<StackAddr> {
    /// How far a frame that overflows is taken to reach.
    const OVERFLOW: usize = 1 << 20;

    let page = |addr: usize| addr & !(PROBE_STEP - 1);
    let has_overflowed = || {
        sp < bounds.low && bounds.low.0 - sp.0 <= OVERFLOW && !is_readable(StackAddr(page(sp.0)))
    };
    if !bounds.contains(sp) && !has_overflowed() {
        return None;
    }
    let lowest = sp.0.saturating_sub(arch::RED_ZONE).max(bounds.low.0);
    let mut pages = (page(lowest)..=bounds.high.0).step_by(PROBE_STEP);
    pages.find(|&it| is_readable(StackAddr(it))).map(|it| StackAddr(it.max(lowest)))
}
