//! AddressSanitizer's fake stacks. To catch a use after a return, an instrumented function keeps its locals in a
//! *fake frame*, and only a pointer to that in its registers or its real frame.
//!
//! ```text
//!   memory   | magic, names, pc, real stack pointer | local |    | local |    |
//!   shadow   | f1 f1 f1 f1                          | 00 00 | f2 | 00 04 | f3 |
//! ```
//!
//! The sanitizer's own query needs the handle of a fake stack. Each thread and each annotated fiber has another, a
//! fiber that migrates uses several, and a handle dangles once its owner has gone. So a frame is found from its
//! shadow instead, which needs nothing from the thread that made it. All of this is async-signal-safe.

use super::arch::{first_nonzero_word, weak_symbol};
use super::stack::{main_stack_top, try_read};
use crate::addr::{StackAddr, WORD};
use crate::arch::read_word;
use crate::sys::FakeFrame;
use std::mem::transmute;

const LEFT_REDZONE: u8 = 0xf1;
const MIDDLE_REDZONE: u8 = 0xf2;
const RIGHT_REDZONE: u8 = 0xf3;
const OUT_OF_SCOPE: u8 = 0xf8;
const LIVE_FRAME: usize = 0x41b5_8ab3;
const HEADER_WORDS: usize = 4;
/// Each frame begins at a multiple of this.
const SMALLEST_FRAME: usize = 64;
const LARGEST_FRAME: usize = 64 << 10;

/// Whether the process has the sanitizer's runtime.
#[inline]
pub(crate) fn has_fake_stacks() -> bool {
    weak_symbol!("__asan_get_shadow_mapping") != 0
}

/// The live fake frame that `addr` points into, if there is one. `addr` may be any number.
pub(crate) fn fake_frame(addr: usize) -> Option<FakeFrame> {
    if !has_fake_stacks() {
        return None;
    }
    let top = main_stack_top().filter(|top| (LARGEST_FRAME..top.0).contains(&addr))?.0;
    let shadow = Shadow::new();
    let redzone = shadow.next_stack_redzone(addr, top)?;

    let blocks = LARGEST_FRAME / SMALLEST_FRAME;
    let first = redzone & !(SMALLEST_FRAME - 1);
    let start = (0..blocks)
        .map(|block| first - block * SMALLEST_FRAME)
        .find(|&at| shadow.of(at) == LEFT_REDZONE && shadow.of(at - WORD) != LEFT_REDZONE)?;
    // A stale pointer may lead to the frame of a thread that is exiting, and so unmapping it.
    let mut header = [0; HEADER_WORDS];
    if start > addr || !try_read(start, &mut header) || header[0] != LIVE_FRAME {
        return None;
    }
    // A real frame looks the same, and a `longjmp` may have cleared the rest of its shadow.
    let last = (first..top.min(start + LARGEST_FRAME))
        .step_by(SMALLEST_FRAME)
        .find(|&at| shadow.of_block(at).contains(&RIGHT_REDZONE))?;
    let locals = StackAddr(start + HEADER_WORDS * WORD)..StackAddr(last + SMALLEST_FRAME);
    Some(FakeFrame { locals, real: StackAddr(header[HEADER_WORDS - 1]) })
}

/// One byte for each word of the program's memory.
struct Shadow {
    offset: usize,
}

impl Shadow {
    /// The process has the sanitizer.
    fn new() -> Self {
        type Mapping = extern "C" fn(&mut usize, &mut usize);
        let get = weak_symbol!("__asan_get_shadow_mapping");
        // SAFETY: the function is there, with this type.
        let get = unsafe { transmute::<usize, Mapping>(get) };
        let (mut scale, mut offset) = (0, 0);
        get(&mut scale, &mut offset);
        Self { offset }
    }

    fn block_of(&self, addr: usize) -> usize {
        (addr / WORD + self.offset) & !(WORD - 1)
    }

    /// `addr` is in or beside a frame.
    fn of_block(&self, addr: usize) -> [u8; WORD] {
        // SAFETY: the program's memory always has a shadow, mapped or not.
        unsafe { read_word(self.block_of(addr)) }.to_le_bytes()
    }

    fn of(&self, addr: usize) -> u8 {
        self.of_block(addr)[addr / WORD % WORD]
    }

    /// The first poisoned word from `addr` on, if that is of a stack frame which `addr` may lie in. The sanitizer's own
    /// search aborts if another thread changes the shadow meanwhile.
    fn next_stack_redzone(&self, addr: usize, top: usize) -> Option<usize> {
        // The program's memory lies on both sides of the shadow, which has none of its own.
        let above_the_shadow = top.next_power_of_two() / WORD + self.offset;
        let memory =
            [0..self.offset.saturating_sub(LARGEST_FRAME), above_the_shadow + LARGEST_FRAME..top]
                .into_iter()
                .find(|it| it.contains(&addr))?;
        let end = (addr + LARGEST_FRAME).min(memory.end);

        let poisoned_from = |from: usize| {
            (from..(from + 1).next_multiple_of(SMALLEST_FRAME))
                .step_by(WORD)
                .find(|&at| self.of(at) != 0)
        };
        let found = poisoned_from(addr & !(WORD - 1)).or_else(|| {
            let blocks = self.block_of(addr) + WORD..self.block_of(end);
            // SAFETY: they are the shadow of the program's memory.
            let block = unsafe { first_nonzero_word(blocks.start, blocks.end) };
            blocks.contains(&block).then(|| poisoned_from((block - self.offset) * WORD))?
        })?;
        // A small number counts the bytes of a word that a variable ends in.
        let found = if self.of(found) < WORD as u8 { found + WORD } else { found };
        let is_of_a_frame =
            matches!(self.of(found), LEFT_REDZONE | MIDDLE_REDZONE | RIGHT_REDZONE | OUT_OF_SCOPE);
        is_of_a_frame.then_some(found)
    }
}
