//! x86-64 relocations and stubs.

use cranelift_codegen::binemit::Reloc;
use cranelift_codegen::isa::CallConv;
use cranelift_module::ModuleReloc;
use gimli::X86_64;
use gimli::write::{CallFrameInstruction, FrameDescriptionEntry};

use super::BadRelocation;

/// How far a relative call reaches.
pub(crate) const NEAR: usize = 1 << 31;

/// How far into a relative call its relocation lies.
pub(crate) const CALL_RELOCATION_OFFSET: usize = 1;

/// The no-op that replaces the spacer of a direct call.
pub(crate) const SPACER: &[u8] = &[0x0f, 0x1f, 0x44, 0x00, 0x00];

/// `rdi`, `rsi`, `rdx`, `rcx`, `r8` and `r9`: those of every convention but Windows'.
pub(crate) const INTEGER_ARGUMENTS: [u8; 6] = [7, 6, 2, 1, 8, 9];

/// `r15`.
pub(crate) const PINNED: u8 = 15;

pub(crate) const VECTOR_RESULTS: u8 = 2;

/// How many of those registers `convention` uses.
pub(crate) fn integer_arguments(_: CallConv) -> usize {
    INTEGER_ARGUMENTS.len()
}

pub(crate) fn integer_results(convention: CallConv) -> &'static [u8] {
    if convention == CallConv::Tail { &[0, 1, 2, 6, 7] } else { &[0, 2] }
}

/// A jump to the address in `cell` that leaves every argument in place.
pub(crate) fn stub(cell: usize, convention: CallConv) -> Vec<u8> {
    let cell = &cell.to_le_bytes()[..];
    if convention == CallConv::PreserveAll {
        // No register is free: push rax; mov rax, [cell]; xchg [rsp], rax; ret
        [&[0x50, 0x48, 0xa1], cell, &[0x48, 0x87, 0x04, 0x24, 0xc3]].concat()
    } else {
        // mov r11, cell; jmp [r11]
        [&[0x49, 0xbb], cell, &[0x41, 0xff, 0x23]].concat()
    }
}

/// Whether `reloc` only transfers control to the start of its target, so that a veneer can stand
/// in for that.
pub(crate) fn is_call(code: &[u8], reloc: &ModuleReloc) -> bool {
    // Taking a near address has the same kind. Its `lea` ends in a ModRM byte below 0x40.
    let opcode = (reloc.offset as usize).checked_sub(1).and_then(|before| code.get(before));
    matches!(reloc.kind, Reloc::X86CallPCRel4 | Reloc::X86CallPLTRel4)
        && reloc.addend == -4
        && matches!(opcode, Some(0xe8 | 0xe9))
}

pub(super) fn relocate(
    kind: Reloc,
    field: &mut [u8; 4],
    place: u64,
    target: u64,
) -> Result<(), BadRelocation> {
    let (Reloc::X86PCRel4 | Reloc::X86CallPCRel4 | Reloc::X86CallPLTRel4) = kind else {
        return Err(BadRelocation::Unsupported);
    };
    let distance = target.wrapping_sub(place).cast_signed();
    *field = i32::try_from(distance).map_err(|_| BadRelocation::OutOfRange)?.to_le_bytes();
    Ok(())
}

/// The offset of each `ret` that follows an epilogue.
pub(crate) fn returns(code: &[u8]) -> impl Iterator<Item = u32> {
    // mov rsp, rbp; pop rbp; ret. Should these bytes lie inside another instruction, the result is
    // an offset at which no instruction starts, and its description is never used.
    const EPILOGUE: [u8; 5] = [0x48, 0x89, 0xec, 0x5d, 0xc3];
    let windows = (4..).zip(code.windows(EPILOGUE.len()));
    windows.filter_map(|(ret, code)| (code == EPILOGUE).then_some(ret))
}

/// Cranelift describes only the prologue. At a `ret` that description skips the caller, and a
/// debugger stepping there loses its place.
pub(crate) fn describe_return(ret: u32, frame: &mut FrameDescriptionEntry) {
    frame.add_instruction(ret, CallFrameInstruction::RememberState);
    frame.add_instruction(ret, CallFrameInstruction::Cfa(X86_64::RSP, 8));
    frame.add_instruction(ret, CallFrameInstruction::SameValue(X86_64::RBP));
    frame.add_instruction(ret + 1, CallFrameInstruction::RestoreState);
}
