//! x86-64.

/// The address of a function that the program may lack, or zero. It takes no lock, as `dlsym` would.
macro_rules! weak_symbol {
    ($name:literal) => {{
        let address: usize;
        // SAFETY: it only reads a word that the loader has filled in.
        unsafe {
            std::arch::asm!(
                concat!(".weak ", $name),
                concat!("mov {}, [rip + ", $name, "@GOTPCREL]"),
                out(reg) address,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        address
    }};
}
pub(crate) use weak_symbol;

/// Makes a client request of Valgrind. Gives zero where that is not running.
#[inline]
pub(crate) fn ask_valgrind(request: &[usize; 6]) -> usize {
    let mut answer = 0;
    // SAFETY: the rotations come to a whole turn, so on a real processor this changes only the flags.
    unsafe {
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") request,
            inout("rdx") answer,
            options(nostack),
        );
    }
    answer
}

/// The address of the first word in `start..end` that is not zero, or else one that is not in that range. It is as quick
/// in a build that is unoptimised and instrumented.
///
/// # Safety
/// The words are readable and aligned.
#[inline]
pub(crate) unsafe fn first_nonzero_word(mut start: usize, end: usize) -> usize {
    // SAFETY: it reads only those words.
    unsafe {
        std::arch::asm!(
            "2: cmp {0}, {1}", "jae 3f", "cmp qword ptr [{0}], 0", "jne 3f", "add {0}, 8", "jmp 2b", "3:",
            inout(reg) start,
            in(reg) end,
            options(readonly, nostack),
        );
    }
    start
}

/// The signal handler's entry. It aligns the stack, which qemu 7.2 does not.
///
/// # Safety
/// It is called as a handler with `SA_SIGINFO`.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn enter_handler() {
    std::arch::naked_asm!(
        ".cfi_startproc",
        "push rbp\n .cfi_def_cfa_offset 16\n .cfi_offset rbp, -16",
        "mov rbp, rsp\n .cfi_def_cfa_register rbp",
        "and rsp, -16",
        "call {handle}",
        "leave\n .cfi_def_cfa rsp, 8\n .cfi_restore rbp",
        "ret",
        ".cfi_endproc",
        handle = sym super::super::signal::handle,
    )
}

/// The calls that only wait, and that later architectures have replaced with others.
pub(crate) const OLDER_WAITS: &[libc::c_long] =
    &[libc::SYS_epoll_wait, libc::SYS_poll, libc::SYS_select];
