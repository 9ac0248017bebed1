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
use crate::sys::{PROBE_STEP, is_readable, mark_defined, unreported, words_in};
use libc::{mcontext_t, stack_t, ucontext_t};
use std::mem::{self, offset_of};
use std::ops::Range;
use std::ptr;

/// Has the kernel forget the stack while a handler runs on it.
const SS_AUTODISARM: libc::c_int = 1 << 31;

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
            libc::sigaltstack(ptr::null(), &mut stack);
            stack
        };
        Self::new(&stack, sp, 0)
    }

    /// One that the kernel has disarmed, and that is a local variable among `frames`. Those begin at the stack pointer.
    ///
    /// # Safety
    /// They are readable, and do not change.
    pub(crate) unsafe fn disarmed_in(frames: StackBounds) -> Option<Self> {
        let mut search = frame_search(frames);
        let look_at = |word| {
            let mut word = [word];
            mark_defined(&mut word);
            search(word[0]).filter(|it| it.ss_flags & SS_AUTODISARM != 0)
        };
        // SAFETY: the contracts are the same.
        let mut words = unsafe { words_in(frames.low.0..frames.high.0) };
        Self::new(&unreported(|| words.find_map(look_at))?, frames.low, arch::RED_ZONE)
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
    /// Whether `sp` is on an alternate stack that ends by `end`.
    pub(crate) fn is_in_handler(&self, sp: StackAddr, end: StackAddr) -> bool {
        let frames = StackBounds { low: sp, high: end };
        let (mut search, mut is_found) = (frame_search(frames), false);
        self.read(frames, |words| is_found |= words.iter().any(|&word| search(word).is_some()));
        is_found
    }
}

/// Is given each word of `frames` in turn, and finds an alternate stack that has the youngest of them. The kernel's frame
/// there has no link, and then the start, the flags and the size of that stack.
fn frame_search(frames: StackBounds) -> impl FnMut(usize) -> Option<stack_t> {
    let (mut last, mut at) = ([usize::MAX; 4], frames.low.0);
    move |word| {
        (last, at) = ([last[1], last[2], last[3], word], at + WORD);
        let ([link, low, _, ss_size], ss_flags) = (last, last[2] as libc::c_int);
        let is_found = link == 0
            && (ss_size..frames.low.0).contains(&low)
            && ss_flags & !(libc::SS_ONSTACK | SS_AUTODISARM) == 0
            && (at + size_of::<mcontext_t>()..=frames.high.0).contains(&(low + ss_size));
        is_found.then(|| stack_t { ss_sp: ptr::without_provenance_mut(low), ss_flags, ss_size })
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
