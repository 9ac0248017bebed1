//! aarch64. `x86_64.rs` documents each item.

pub(crate) use super::super::signal::handle as enter_handler;

macro_rules! weak_symbol {
    ($name:literal) => {{
        let address: usize;
        // SAFETY: it only reads a word that the loader has filled in.
        unsafe {
            std::arch::asm!(
                concat!(".weak ", $name),
                concat!("adrp {0}, :got:", $name),
                concat!("ldr {0}, [{0}, :got_lo12:", $name, "]"),
                out(reg) address,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        address
    }};
}
pub(crate) use weak_symbol;

#[inline]
pub(crate) fn ask_valgrind(request: &[usize; 6]) -> usize {
    let mut answer = 0;
    // SAFETY: the rotations come to a whole turn, so on a real processor this changes nothing.
    unsafe {
        std::arch::asm!(
            "ror x12, x12, 3", "ror x12, x12, 13", "ror x12, x12, 51", "ror x12, x12, 61",
            "orr x10, x10, x10",
            in("x4") request,
            inout("x3") answer,
            options(nostack, preserves_flags),
        );
    }
    answer
}

/// # Safety
/// The words are readable and aligned.
#[inline]
pub(crate) unsafe fn first_nonzero_word(mut start: usize, end: usize) -> usize {
    // SAFETY: it reads only those words.
    unsafe {
        std::arch::asm!(
            "2: cmp {0}, {1}", "b.hs 3f", "ldr {2}, [{0}]", "cbnz {2}, 3f", "add {0}, {0}, 8", "b 2b", "3:",
            inout(reg) start,
            in(reg) end,
            out(reg) _,
            options(readonly, nostack),
        );
    }
    start
}

pub(crate) const OLDER_WAITS: &[libc::c_long] = &[];
