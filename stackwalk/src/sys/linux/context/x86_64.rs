//! The registers in an x86-64 signal frame.

use super::Caller;
use crate::addr::WORD;
use crate::arch::read_word;
use crate::sys::x86_64::LEGACY_REGISTERS;
use libc::{REG_RBP, REG_RIP, REG_RSP, mcontext_t};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(super) const SP_OFFSET: usize = REG_RSP as usize * WORD;

/// A leaf function may keep data this far below the stack pointer.
pub(super) const RED_ZONE: usize = 128;

pub(super) fn pc(machine: &mcontext_t) -> usize {
    machine.gregs[REG_RIP as usize] as usize
}

pub(super) fn sp(machine: &mcontext_t) -> usize {
    machine.gregs[REG_RSP as usize] as usize
}

pub(super) fn fp(machine: &mcontext_t) -> usize {
    machine.gregs[REG_RBP as usize] as usize
}

pub(super) fn system_call(machine: &mcontext_t) -> (usize, [usize; 6]) {
    use libc::{REG_R8, REG_R9, REG_R10, REG_RAX, REG_RDI, REG_RDX, REG_RSI};
    let read = |register| machine.gregs[register as usize] as usize;
    (read(REG_RAX), [REG_RDI, REG_RSI, REG_RDX, REG_R10, REG_R8, REG_R9].map(read))
}

/// # Safety
///
/// The instruction at the PC and the word at the stack pointer must be readable.
pub(super) unsafe fn caller(machine: &mcontext_t) -> Caller {
    // SAFETY: the contracts are the same.
    unsafe { crate::sys::x86_64::caller(pc(machine), sp(machine), fp(machine)) }
}

/// Where the general registers and the PC lie, then the x87 and XMM ones, then each `xsave` component that is in use:
/// AVX, AVX-512, AMX, APX and whatever comes next. The gaps between those hold stale words of the stack.
///
/// # Safety
///
/// `machine` must lie in a live signal frame, which the kernel has made.
pub(super) unsafe fn register_areas(machine: &mcontext_t) -> impl Iterator<Item = Range<usize>> {
    /// The kernel's note in the unused end of the `fxsave` area: a magic number, the components, and their size.
    const NOTE: usize = 464;
    const MAGIC: u32 = 0x4650_5853;
    const COMPONENTS_IN_USE: usize = 512;

    let general = std::ptr::from_ref(machine).expose_provenance();
    // SAFETY: `fpregs`, which `libc` hides on musl, follows the general registers. The kernel points
    // it into the same frame, or leaves it null.
    let state = unsafe { read_word(general + size_of_val(&machine.gregs)) };
    // SAFETY: the note is always there, and it says whether the header is.
    let word = |offset| unsafe { read_word(state + offset) };
    let (in_use, size) = match state != 0 && word(NOTE) as u32 == MAGIC {
        true => {
            (word(NOTE + WORD) & word(COMPONENTS_IN_USE), word(NOTE + 2 * WORD) as u32 as usize)
        }
        false => (0, 0),
    };
    let extended = (2..usize::BITS).filter(move |index| in_use >> index & 1 == 1).map(component);
    let saved = (state != 0).then_some(LEGACY_REGISTERS).into_iter();
    let saved = saved.chain(extended.filter(move |part| part.end <= size));
    std::iter::once(general..general + (REG_RIP as usize + 1) * WORD)
        .chain(saved.map(move |part| state + part.start..state + part.end))
}

/// Where `xsave` puts a component.
fn component(index: u32) -> Range<usize> {
    /// In a virtual machine, asking the processor takes many microseconds. Relaxed: its answer never changes.
    static KNOWN: [AtomicU64; 64] = [const { AtomicU64::new(0) }; _];

    let known = &KNOWN[index as usize];
    if known.load(Relaxed) == 0 {
        let answer = std::arch::x86_64::__cpuid_count(0xd, index);
        known.store(u64::from(answer.ebx) << 32 | u64::from(answer.eax), Relaxed);
    }
    let (offset, size) =
        ((known.load(Relaxed) >> 32) as usize, known.load(Relaxed) as u32 as usize);
    offset..offset + size
}

/// Calls `function(argument)` with `sp` as its stack pointer. An unwinder can pass at every instruction.
///
/// # Safety
/// The memory below `sp` is unused stack, with room for the call. `sp` is aligned to 16 bytes.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn call_on_stack(
    sp: super::StackAddr,
    function: unsafe extern "C" fn(*mut ()),
    argument: *mut (),
) {
    std::arch::naked_asm!(
        ".cfi_startproc",
        "push rbp\n .cfi_def_cfa_offset 16\n .cfi_offset rbp, -16",
        "mov rbp, rsp\n .cfi_def_cfa_register rbp",
        "mov rsp, rdi",
        "mov rdi, rdx",
        "call rsi",
        "leave\n .cfi_def_cfa rsp, 8\n .cfi_restore rbp",
        "ret",
        ".cfi_endproc",
    )
}
