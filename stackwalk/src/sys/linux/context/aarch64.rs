//! The registers in an aarch64 signal frame.

use super::Caller;
use crate::arch::read_word;
use libc::mcontext_t;
use std::mem::offset_of;
use std::ops::Range;

pub(super) const SP_OFFSET: usize = offset_of!(mcontext_t, sp);

/// Linux lets no function keep data below the stack pointer.
pub(super) const RED_ZONE: usize = 0;

pub(super) fn pc(machine: &mcontext_t) -> usize {
    machine.pc as usize
}

pub(super) fn sp(machine: &mcontext_t) -> usize {
    machine.sp as usize
}

pub(super) fn fp(machine: &mcontext_t) -> usize {
    machine.regs[29] as usize
}

pub(super) fn system_call(machine: &mcontext_t) -> (usize, [usize; 6]) {
    (machine.regs[8] as usize, std::array::from_fn(|index| machine.regs[index] as usize))
}

/// # Safety
///
/// The instruction at the PC must be readable.
pub(super) unsafe fn caller(machine: &mcontext_t) -> Caller {
    const PUSH_RECORD: u32 = 0xa9bf_7bfd;
    const MOV_FP_SP: u32 = 0x9100_03fd;
    const RET: u32 = 0xd65f_03c0;
    const BTI_C: u32 = 0xd503_245f;
    const PACIASP: u32 = 0xd503_233f;
    const AUTIASP: u32 = 0xd503_23bf;

    // SAFETY: the instruction is readable, and instructions are aligned.
    match unsafe { (pc(machine) as *const u32).read_volatile() } {
        BTI_C | PACIASP | PUSH_RECORD | MOV_FP_SP | AUTIASP | RET => {
            Caller::Frameless(machine.regs[30] as usize)
        }
        _ => Caller::Record(fp(machine)),
    }
}

/// Where X0 to X30, the stack pointer and the PC lie, then the contents of each record that follows them: the NEON,
/// SVE and SME registers, and whatever comes next.
///
/// # Safety
///
/// `machine` must lie in a live signal frame, which the kernel has made.
pub(super) unsafe fn register_areas(machine: &mcontext_t) -> impl Iterator<Item = Range<usize>> {
    const FIRST_RECORD: usize = (offset_of!(mcontext_t, pstate) + 8).next_multiple_of(16);
    /// A magic number, the record's size, and a word that is no register.
    const HEADER: usize = 16;
    /// Its second word points at the records that did not fit.
    const EXTRA: u32 = 0x4558_5401;

    let start = std::ptr::from_ref(machine).expose_provenance();
    let mut next = start + FIRST_RECORD;
    let records = std::iter::from_fn(move || {
        // SAFETY: the records end with one that has no size.
        let word = |addr| unsafe { read_word(addr) };
        if word(next) as u32 == EXTRA {
            next = word(next + 8);
        }
        let (record, size) = (next, word(next) >> 32);
        next += size;
        (size != 0).then_some(record + HEADER..next)
    });
    std::iter::once(start + offset_of!(mcontext_t, regs)..start + offset_of!(mcontext_t, pstate))
        .chain(records)
}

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
        "stp x29, x30, [sp, -16]!\n .cfi_def_cfa_offset 16\n .cfi_offset x29, -16\n .cfi_offset x30, -8",
        "mov x29, sp\n .cfi_def_cfa_register x29",
        "mov sp, x0",
        "mov x0, x2",
        "blr x1",
        "mov sp, x29\n .cfi_def_cfa_register sp",
        "ldp x29, x30, [sp], 16\n .cfi_def_cfa_offset 0\n .cfi_restore x29\n .cfi_restore x30",
        "ret",
        ".cfi_endproc",
    )
}
