//! x86-64.

use std::arch::asm;
use std::mem::MaybeUninit;
use std::ptr;

/// The floating-point settings that a call must preserve: the control bits of MXCSR, and above them
/// the x87 control word.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FloatControl(u32);

impl FloatControl {
    /// The lower six bits record exceptions, and any call may change them.
    const MXCSR_CONTROL: u32 = 0xffc0;

    /// On some processors this costs more than the rest of a switch.
    #[inline(always)]
    pub(crate) fn current() -> Self {
        let (mxcsr, x87): (u32, u32);
        let mut scratch = MaybeUninit::<[u32; 2]>::uninit();
        // SAFETY: it writes only to the scratch space, and reads back what it wrote.
        unsafe {
            asm!(
                "stmxcsr [{scratch}]",
                "fnstcw [{scratch} + 4]",
                "mov {mxcsr:e}, [{scratch}]",
                "movzx {x87:e}, word ptr [{scratch} + 4]",
                scratch = in(reg) scratch.as_mut_ptr(),
                mxcsr = out(reg) mxcsr,
                x87 = lateout(reg) x87,
                options(nostack, preserves_flags),
            );
        }
        Self(mxcsr & Self::MXCSR_CONTROL | x87 << 16)
    }

    /// # Safety
    /// The caller computes nothing in floating point until it has returned or switched to the code
    /// whose settings these are.
    #[inline(always)]
    pub(crate) unsafe fn install(self) {
        let words = [self.0 & Self::MXCSR_CONTROL, self.0 >> 16];
        // SAFETY: both values came from these registers.
        unsafe {
            asm!(
                "ldmxcsr [{words}]",
                // An exception that one side has masked must not trap once the other unmasks it.
                "fnstsw ax",
                "test al, al",
                "jz 2f",
                "fnclex",
                "2: fldcw [{words} + 4]",
                words = in(reg) &words,
                out("ax") _,
                options(nostack, readonly),
            );
        }
    }
}

/// A function, by the addresses that calls to it mention: its own, and that of a pointer to it.
#[derive(Clone, Copy)]
pub(crate) struct Callee([usize; 2]);

impl Callee {
    /// That of the first call in `code`, and the code that follows.
    ///
    /// # Safety
    /// `code` is a compiler's, and no bytes before its first call can be taken for one.
    pub(crate) unsafe fn of_first_call(code: &[u8]) -> Option<(Self, &[u8])> {
        (0..code.len()).find_map(|at| {
            let (operand, is_pointer) = match &code[at..] {
                // `call`, or `lea rax` for one.
                [0xe8, operand @ ..] | [0x48, 0x8d, 0x05, operand @ ..] => (operand, false),
                // The same through a pointer.
                [0xff, 0x15, operand @ ..] | [0x48, 0x8b, 0x05, operand @ ..] => (operand, true),
                _ => return None,
            };
            let address = relative(operand.first_chunk()?);
            // SAFETY: the instruction would read it too.
            let read = || unsafe { ptr::with_exposed_provenance::<usize>(address).read() };
            Some((Self([if is_pointer { read() } else { address }, address]), &operand[4..]))
        })
    }

    /// It decodes nothing, and tries any four bytes as an operand.
    pub(crate) fn is_called_in(self, code: &[u8]) -> bool {
        code.array_windows().any(|operand| self.0.contains(&relative(operand)))
    }
}

/// The address that an instruction means by this operand, which is its last.
#[inline]
fn relative(operand: &[u8; 4]) -> usize {
    operand.as_ptr_range().end.addr().wrapping_add_signed(i32::from_le_bytes(*operand) as isize)
}
