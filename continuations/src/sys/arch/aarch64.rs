//! aarch64. `x86_64` says what each item is for.

use std::arch::asm;

/// FPCR, whose upper half is reserved.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FloatControl(u32);

impl FloatControl {
    #[inline(always)]
    pub(crate) fn current() -> Self {
        let fpcr: u64;
        // SAFETY: it only reads the register.
        unsafe { asm!("mrs {}, fpcr", out(reg) fpcr, options(nomem, nostack, preserves_flags)) };
        Self(fpcr as u32)
    }

    /// # Safety
    /// As on x86-64.
    #[inline(always)]
    pub(crate) unsafe fn install(self) {
        // Here it is the write that stalls.
        if self != Self::current() {
            // SAFETY: the value came from this register.
            unsafe { asm!("msr fpcr, {}", in(reg) u64::from(self.0), options(nostack)) };
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Callee(usize);

impl Callee {
    /// # Safety
    /// As on x86-64.
    pub(crate) unsafe fn of_first_call(code: &[u8]) -> Option<(Self, &[u8])> {
        let mut instructions = code.as_chunks().0.iter();
        let callee = instructions.find_map(Self::of)?;
        Some((callee, instructions.as_slice().as_flattened()))
    }

    pub(crate) fn is_called_in(self, code: &[u8]) -> bool {
        code.as_chunks().0.iter().any(|instruction| Self::of(instruction) == Some(self))
    }

    fn of(instruction: &[u8; 4]) -> Option<Self> {
        const BL: u32 = 0b10_0101;
        let bits = u32::from_le_bytes(*instruction);
        let offset = (bits << 6).cast_signed() >> 4;
        (bits >> 26 == BL)
            .then(|| Self(instruction.as_ptr().addr().wrapping_add_signed(offset as isize)))
    }
}
