//! AArch64 relocations and stubs. The ABI leaves `x16` free between a call and its callee.

use cranelift_codegen::binemit::Reloc;
use cranelift_codegen::isa::CallConv;
use cranelift_module::ModuleReloc;
use gimli::AArch64;
use gimli::write::{CallFrameInstruction, FrameDescriptionEntry};

use super::{BadRelocation, TRAP};

/// How far a relative call reaches.
pub(crate) const NEAR: usize = 1 << 27;

/// How far into a relative call its relocation lies.
pub(crate) const CALL_RELOCATION_OFFSET: usize = 0;

/// Any call can be patched where it is, and needs no spacer.
pub(crate) const SPACER: &[u8] = &[];

pub(crate) const INTEGER_ARGUMENTS: [u8; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

pub(crate) const PINNED: u8 = 21;

pub(crate) const VECTOR_RESULTS: u8 = 8;

/// How many of those registers `convention` uses.
pub(crate) fn integer_arguments(convention: CallConv) -> usize {
    integer_results(convention).len()
}

pub(crate) fn integer_results(convention: CallConv) -> &'static [u8] {
    &INTEGER_ARGUMENTS[if convention == CallConv::Tail { 2 } else { 0 }..]
}

/// Acquire, paired with the Release that stores a cell. A branch orders no later load, so with a plain
/// one a core could run one member of a batch and then find an earlier member's old body.
const LDAR_X16_AT_X16: [u8; 4] = 0xc8df_fe10_u32.to_le_bytes();
const BR_X16: [u8; 4] = 0xd61f_0200_u32.to_le_bytes();

/// `ldr x16` of the literal that lies this many bytes after the instruction.
const fn ldr_x16_literal(distance: u32) -> [u8; 4] {
    (0x5800_0010 | (distance / 4) << 5).to_le_bytes()
}

/// A jump to the address in `cell` that leaves every argument in place.
pub(crate) fn stub(cell: usize, _: CallConv) -> Vec<u8> {
    let code = [ldr_x16_literal(16), LDAR_X16_AT_X16, BR_X16, TRAP];
    [code.as_flattened(), &cell.to_le_bytes()].concat()
}

/// Whether `reloc` only transfers control to the start of its target, so that a veneer can stand
/// in for that.
pub(crate) fn is_call(_: &[u8], reloc: &ModuleReloc) -> bool {
    reloc.kind == Reloc::Arm64Call && reloc.addend == 0
}

pub(super) fn relocate(
    kind: Reloc,
    field: &mut [u8; 4],
    place: u64,
    target: u64,
) -> Result<(), BadRelocation> {
    let (mask, immediate) = match kind {
        Reloc::Arm64Call => {
            let instructions = target.wrapping_sub(place).cast_signed() >> 2;
            (0x03ff_ffff, signed(instructions, 26)?)
        }
        Reloc::Aarch64AdrPrelPgHi21 => {
            // `adrp` counts in 4 KiB whatever the page size, and splits its immediate in two.
            let pages = signed((target >> 12).wrapping_sub(place >> 12).cast_signed(), 21)?;
            (0x60ff_ffe0, (pages & 3) << 29 | (pages >> 2) << 5)
        }
        Reloc::Aarch64AddAbsLo12Nc => (0x003f_fc00, (target as u32 & 0xfff) << 10),
        _ => return Err(BadRelocation::Unsupported),
    };
    *field = (u32::from_le_bytes(*field) & !mask | immediate).to_le_bytes();
    Ok(())
}

/// `value` as a two's complement number of `bits` bits.
fn signed(value: i64, bits: u32) -> Result<u32, BadRelocation> {
    match value >> (bits - 1) {
        0 | -1 => Ok(value as u32 & ((1 << bits) - 1)),
        _ => Err(BadRelocation::OutOfRange),
    }
}

/// The offset of each `ret` that follows an epilogue.
pub(crate) fn returns(code: &[u8]) -> impl Iterator<Item = u32> {
    // ldp x29, x30, [sp], #16; ret
    const EPILOGUE: [[u8; 4]; 2] = [0xa8c1_7bfd_u32.to_le_bytes(), 0xd65f_03c0_u32.to_le_bytes()];
    let pairs = (4..).step_by(4).zip(code.as_chunks().0.windows(2));
    pairs.filter_map(|(ret, pair)| (pair == EPILOGUE).then_some(ret))
}

/// Cranelift describes only the prologue. At a `ret` that description skips the caller, and a
/// debugger stepping there loses its place.
pub(crate) fn describe_return(ret: u32, frame: &mut FrameDescriptionEntry) {
    frame.add_instruction(ret, CallFrameInstruction::RememberState);
    frame.add_instruction(ret, CallFrameInstruction::Cfa(AArch64::SP, 0));
    frame.add_instruction(ret, CallFrameInstruction::SameValue(AArch64::X29));
    frame.add_instruction(ret, CallFrameInstruction::SameValue(AArch64::X30));
    frame.add_instruction(ret + 4, CallFrameInstruction::RestoreState);
}
