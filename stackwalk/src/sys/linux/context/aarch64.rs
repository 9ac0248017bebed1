//! The registers in an aarch64 signal frame.

use libc::mcontext_t;

use super::Caller;

/// Linux lets no function keep data below the stack pointer.
pub(super) const RED_ZONE: usize = 0;

/// The kernel's `fpsimd_context`: the first record after the general registers.
#[repr(C, align(16))]
struct VectorRecord {
    magic: u32,
    _size_and_status: [u32; 3],
    halves: [u64; 64],
}

const VECTOR_MAGIC: u32 = 0x4650_8001;
const RECORDS_OFFSET: usize = (std::mem::offset_of!(mcontext_t, pstate) + 8).next_multiple_of(16);

pub(super) fn pc(machine: &mcontext_t) -> usize {
    machine.pc as usize
}

pub(super) fn sp(machine: &mcontext_t) -> usize {
    machine.sp as usize
}

pub(super) fn fp(machine: &mcontext_t) -> usize {
    machine.regs[29] as usize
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

/// X0 to X30, the stack pointer and the PC, then both halves of each vector register.
///
/// # Safety
///
/// `machine` must lie in a live signal frame.
pub(super) unsafe fn registers(machine: &mcontext_t) -> impl Iterator<Item = usize> {
    // SAFETY: the records fill the aligned 4 KiB that end `mcontext_t`, and the kernel wrote the
    // first one.
    let record =
        unsafe { &*std::ptr::from_ref(machine).byte_add(RECORDS_OFFSET).cast::<VectorRecord>() };
    let halves = if record.magic == VECTOR_MAGIC { &record.halves[..] } else { &[] };
    let general = machine.regs.iter().chain([&machine.sp, &machine.pc]);
    general.chain(halves).map(|&word| word as usize)
}
