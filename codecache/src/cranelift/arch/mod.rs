//! Relocations, registers, and the few instructions that we write ourselves.

use cranelift_codegen::binemit::Reloc;
use cranelift_codegen::isa::CallConv;
use cranelift_module::ModuleReloc;

use super::error::BadRelocation;
use crate::sys::convention::HOME_SPACE;

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod native;

pub(super) use crate::arch::{TRAP, VENEER_LEN, veneer};
pub(super) use native::*;

/// That of `extern "C"`. Only Windows has a caller reserve room for its callee.
pub(super) const HOST_CONVENTION: CallConv =
    if HOME_SPACE == 0 { CallConv::SystemV } else { CallConv::WindowsFastcall };

/// Points `reloc` at `target`, in `bytes` that will live at the address `base`.
pub(super) fn relocate(
    bytes: &mut [u8],
    base: usize,
    reloc: &ModuleReloc,
    target: usize,
) -> Result<(), BadRelocation> {
    let offset = reloc.offset as usize;
    let target = (target as u64).wrapping_add_signed(reloc.addend);
    match reloc.kind {
        Reloc::Abs8 => *field(bytes, offset)? = target.to_le_bytes(),
        Reloc::Abs4 => {
            let target = u32::try_from(target).map_err(|_| BadRelocation::OutOfRange)?;
            *field(bytes, offset)? = target.to_le_bytes();
        }
        kind => native::relocate(kind, field(bytes, offset)?, (base + offset) as u64, target)?,
    }
    Ok(())
}

fn field<const N: usize>(bytes: &mut [u8], offset: usize) -> Result<&mut [u8; N], BadRelocation> {
    bytes.get_mut(offset..).and_then(<[u8]>::first_chunk_mut).ok_or(BadRelocation::OutOfBounds)
}
