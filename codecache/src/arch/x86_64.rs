//! x86-64.

use stackwalk::CodeAddr;

pub(crate) const INSTRUCTION_ALIGNMENT: usize = 1;

/// Whether a core can be given new code without being serialised, in memory that it is not running (rule 14).
pub(crate) const FETCH_SEES_STORES: bool = true;

/// Four `int3`.
pub(crate) const TRAP: [u8; 4] = [0xcc; 4];

/// Instruction caches are coherent here, across aliases too.
///
/// # Safety
/// `code` is mapped.
pub(crate) unsafe fn flush_instruction_cache(_code: std::ops::Range<CodeAddr>) {}

/// `fn() -> u8 { value }`: `mov al, value; ret`.
#[allow(dead_code, reason = "only some systems probe for an emulator")]
pub(crate) fn returning(value: u8) -> [u8; 3] {
    [0xb0, value, 0xc3]
}

/// `jmp [rip + 2]; int3; int3`, and then the target.
pub(crate) fn veneer(target: usize) -> [u8; super::VENEER_LEN] {
    super::halves([0xff, 0x25, 2, 0, 0, 0, 0xcc, 0xcc], target.to_le_bytes())
}

pub(crate) const PAD_ENTRY: usize = 1;

/// `int3; call [rip + 1]; int3`, and then the landing's address. Windows reads on from a return address, in search of an
/// epilogue, so that must be code.
pub(crate) fn pad(landing: CodeAddr) -> [u8; super::PAD_LEN] {
    super::halves([0xcc, 0xff, 0x15, 1, 0, 0, 0, 0xcc], landing.0.to_le_bytes())
}

/// Pushes `word` and jumps to `target`, and changes no other register: `push [rip + 18]`, a veneer, and the word.
pub(crate) fn jump_with(word: usize, target: CodeAddr) -> [u8; super::JUMP_WITH_LEN] {
    let code = [&[0xff, 0x35, 18, 0, 0, 0][..], &veneer(target.0), &TRAP[..2], &word.to_le_bytes()];
    code.concat().try_into().expect("it has one length")
}

/// A `call` or `jmp` with a 32-bit displacement, which one store replaces.
#[derive(Clone, Copy)]
pub(crate) struct Branch {
    /// Where the displacement lies.
    pub(crate) field: usize,
}

impl Branch {
    pub(crate) const LEN: usize = 5;

    /// The one that `code` begins with, at the address `at`.
    pub(crate) fn decode(code: &[u8], at: usize) -> Result<Self, &'static str> {
        match code {
            [0xe8 | 0xe9, _, _, _, _, ..] if (at + 1) % 8 <= 4 => Ok(Self { field: at + 1 }),
            [0xe8 | 0xe9, _, _, _, _, ..] => Err("its displacement crosses a multiple of 8 bytes"),
            _ => Err("no `call` or `jmp` with a 32-bit displacement has been written there"),
        }
    }

    /// The four bytes of `field` that lead to `target`, if that is in reach.
    pub(crate) fn to(self, target: usize) -> Option<[u8; 4]> {
        let distance = target.wrapping_sub(self.field + 4).cast_signed();
        i32::try_from(distance).ok().map(i32::to_le_bytes)
    }
}

/// How far below the frame pointer a call at the end of `code` stores its return address, going by the last prologue in it.
pub(crate) fn depth_of_return_address(code: &[u8]) -> Option<usize> {
    // `push rbp`, and either encoding of `mov rbp, rsp`.
    let is_prologue = |it: &[u8]| matches!(it, [0x55, 0x48, 0x89, 0xe5] | [0x55, 0x48, 0x8b, 0xec]);
    let (mut rest, mut depth) = (&code[code.windows(4).rposition(is_prologue)? + 4..], 8);
    loop {
        let (bytes, after) = match *rest {
            // `push`, and the two forms of `sub rsp`.
            [0x50..=0x57, ref after @ ..] | [0x41, 0x50..=0x57, ref after @ ..] => (8, after),
            [0x48, 0x83, 0xec, bytes @ ..0x80, ref after @ ..] => (bytes.into(), after),
            [0x48, 0x81, 0xec, a, b, c, d, ref after @ ..] => {
                (u32::from_le_bytes([a, b, c, d]), after)
            }
            _ => return Some(depth),
        };
        (rest, depth) = (after, depth + bytes as usize);
    }
}
