//! The switch on x86-64.
//!
//! Both sides save the same three words, so one set of unwind rules describes whichever stack `rsp`
//! points to. A resume is entered by `call` and a suspension leaves by `ret`, while the other two
//! steps are jumps. That keeps the processor's prediction of returns right.
//!
//! `rdi` carries the message, and `rsi` the stack pointer of the context that has suspended.

use std::arch::{asm, naked_asm};

use super::{Link, start};

/// The last two fields form a frame record.
#[repr(C)]
pub(super) struct Saved {
    rbx: *const (),
    rbp: *const Link,
    rip: usize,
}

impl Saved {
    #[inline(always)]
    pub(super) fn at_root(root: usize, link: *const Link, entry: *const ()) -> Self {
        Self { rbx: entry, rbp: link, rip: root }
    }
}

/// Gives the context's answer and its stack pointer.
///
/// # Safety
/// `sp` points to the `Saved` of the context whose link this is.
#[inline(always)]
pub(super) unsafe fn resume(message: usize, link: *const Link, sp: usize) -> (usize, usize) {
    let (answer, left_at);
    // SAFETY: `rsp`, `rbp` and `rbx` come back as they were, and all others are declared clobbered.
    unsafe {
        asm!(
            "call {enter}",
            enter = sym enter,
            inlateout("rdi") message => answer,
            inlateout("rsi") sp => left_at,
            in("rdx") link,
            lateout("r12") _, lateout("r13") _, lateout("r14") _, lateout("r15") _,
            clobber_abi("C"),
        );
    }
    (answer, left_at)
}

/// # Safety
/// `link` is that of the running stack.
#[inline(always)]
pub(super) unsafe fn suspend(answer: usize, link: *const Link) -> usize {
    let message;
    // SAFETY: as in `resume`.
    unsafe {
        asm!(
            "lea rax, [rip + 2f]",
            "jmp {leave}",
            "2:",
            leave = sym leave,
            inlateout("rdi") answer => message,
            in("rdx") link,
            lateout("r12") _, lateout("r13") _, lateout("r14") _, lateout("r15") _,
            clobber_abi("C"),
        );
    }
    message
}

#[unsafe(naked)]
unsafe extern "C" fn enter() {
    naked_asm!(
        ".cfi_startproc",
        "push rbp\n .cfi_def_cfa_offset 16\n .cfi_offset rbp, -16",
        "mov [rdx], rsp",
        "push rbx\n .cfi_def_cfa_offset 24\n .cfi_offset rbx, -24",
        "mov rsp, rsi",
        "pop rbx\n .cfi_def_cfa_offset 16\n .cfi_restore rbx",
        "pop rbp\n .cfi_def_cfa_offset 8\n .cfi_restore rbp",
        "pop rax\n .cfi_def_cfa_offset 0\n .cfi_register rip, rax",
        "jmp rax",
        ".cfi_endproc",
    )
}

/// `rax` holds the address to go on at.
#[unsafe(naked)]
unsafe extern "C" fn leave() {
    naked_asm!(
        ".cfi_startproc\n .cfi_def_cfa_offset 0\n .cfi_register rip, rax",
        "push rax\n .cfi_def_cfa_offset 8\n .cfi_offset rip, -8",
        "push rbp\n .cfi_def_cfa_offset 16\n .cfi_offset rbp, -16",
        "push rbx\n .cfi_def_cfa_offset 24\n .cfi_offset rbx, -24",
        "mov rsi, rsp",
        "mov rax, [rdx]",
        "lea rsp, [rax - 8]",
        "pop rbx\n .cfi_def_cfa_offset 16\n .cfi_restore rbx",
        "pop rbp\n .cfi_def_cfa_offset 8\n .cfi_restore rbp",
        "ret",
        ".cfi_endproc",
    )
}

/// Where a context begins. An unwinder looks a return address up by the byte before it.
#[inline(always)]
pub(super) fn root_address<Entry: FnOnce() -> usize>() -> usize {
    root::<Entry> as *const () as usize + 1
}

/// The oldest frame of a context, whose caller is whoever resumed it last. `rbp` points to the link.
#[unsafe(naked)]
unsafe extern "C" fn root<Entry: FnOnce() -> usize>() {
    naked_asm!(
        // Only past a signal's frame does gdb go on to a stack at a lower address.
        ".cfi_startproc\n .cfi_signal_frame",
        // The CFA is [rbp] + 16: DW_CFA_def_cfa_expression, of DW_OP_breg6 0, DW_OP_deref, DW_OP_plus_uconst 16.
        ".cfi_escape 0x0f, 5, 0x76, 0, 0x06, 0x23, 16",
        ".cfi_offset rbp, -16\n .cfi_offset rbx, -24",
        "nop",
        "mov rdi, rbx",
        "mov rsi, rbp",
        "call {start}",
        "mov rdi, rax",
        "xor esi, esi",
        "mov rax, [rbp]",
        "lea rsp, [rax - 8]\n .cfi_def_cfa rsp, 24",
        "pop rbx\n .cfi_def_cfa_offset 16\n .cfi_restore rbx",
        "pop rbp\n .cfi_def_cfa_offset 8\n .cfi_restore rbp",
        "ret",
        ".cfi_endproc",
        start = sym start::<Entry>,
    )
}
