//! Calls out of a [`Host`](crate::host::Host) that can be diverted, and a landing for them.

use stackwalk::{Anchor, Carrier, CodeAddr, ReturnAddr, StackAddr};
use std::arch::naked_asm;

/// `host(call, exit)` gives back `call`. Its machine code is that of a [`Host`](crate::host::Host).
pub type LandingHost = extern "C-unwind" fn(*mut (), unsafe extern "C-unwind" fn()) -> *mut ();

/// What `exit` leaves in a register that no convention preserves.
const SCRATCH: usize = 0x5ca7;

struct Call<'a> {
    work: &'a mut dyn FnMut(),
    on_landing: &'a mut dyn FnMut(ReturnAddr),
}

/// Gives `call` the arguments with which a [`LandingHost`] runs `work` inside its frame. Each frame that arrives at
/// [`landing`] then calls `on_landing` with the landing's return address.
///
/// # Safety
///
/// `call` passes them to a `LandingHost` on the calling carrier, and does nothing else with them. No frame of it
/// saves a register but the frame pointer.
pub unsafe fn with_arguments<R>(
    work: impl FnOnce(),
    mut on_landing: impl FnMut(ReturnAddr),
    call: impl FnOnce((*mut (), unsafe extern "C-unwind" fn())) -> R,
) -> R {
    let mut work = Some(work);
    let mut both = Call { work: &mut || work.take().unwrap()(), on_landing: &mut on_landing };
    call(((&raw mut both).cast(), exit))
}

/// The address to give to a `Landing`.
pub fn landing() -> CodeAddr {
    CodeAddr(land as *const () as usize)
}

extern "C-unwind" fn exited<'a>(
    call: &'a mut Call<'a>,
    fp: StackAddr,
    slot: StackAddr,
) -> &'a mut Call<'a> {
    struct Pushed<'a>(&'a Anchor);
    impl Drop for Pushed<'_> {
        fn drop(&mut self) {
            // SAFETY: it was pushed on this stack.
            unsafe { Carrier::current().unwrap().anchors().pop(self.0) };
        }
    }
    let anchor = Anchor::exit_through(fp, slot);
    // SAFETY: the anchor describes our caller, and stays put until it is popped.
    unsafe { Carrier::current().unwrap().anchors().push(&anchor) };
    let _pushed = Pushed(&anchor);
    (call.work)();
    call
}

extern "C" fn landed<'a>(
    call: &'a mut Call<'a>,
    pad: ReturnAddr,
    scratch: usize,
) -> &'a mut Call<'a> {
    assert_eq!(scratch, SCRATCH, "a register has changed on the way to the landing");
    (call.on_landing)(pad);
    call
}

#[cfg(all(target_arch = "x86_64", not(windows)))]
#[unsafe(naked)]
unsafe extern "C-unwind" fn exit() {
    naked_asm!(
        ".cfi_startproc",
        "mov rdx, rsp",
        "push rax\n .cfi_def_cfa_offset 16",
        "call {exited}",
        "pop rcx\n .cfi_def_cfa_offset 8",
        "mov r11, {SCRATCH}",
        "ret",
        ".cfi_endproc",
        exited = sym exited,
        SCRATCH = const SCRATCH,
    )
}

#[cfg(all(target_arch = "x86_64", not(windows)))]
#[unsafe(naked)]
unsafe extern "C" fn land() {
    naked_asm!(
        "mov rdi, rax\n mov rsi, [rsp]\n mov rdx, r11",
        "push rax",
        "call {landed}",
        "mov r11, {SCRATCH}",
        "leave",
        "ret",
        landed = sym landed,
        SCRATCH = const SCRATCH,
    )
}

#[cfg(windows)]
#[unsafe(naked)]
unsafe extern "C-unwind" fn exit() {
    naked_asm!(
        ".seh_proc {exit}",
        "sub rsp, 40\n .seh_stackalloc 40\n .seh_endprologue",
        "lea r8, [rsp + 40]",
        "call {exited}",
        "mov r11, {SCRATCH}",
        "add rsp, 40",
        "ret",
        ".seh_endproc",
        exit = sym exit,
        exited = sym exited,
        SCRATCH = const SCRATCH,
    )
}

#[cfg(windows)]
#[unsafe(naked)]
unsafe extern "C" fn land() {
    naked_asm!(
        "mov rcx, rax\n mov rdx, [rsp]\n mov r8, r11",
        "sub rsp, 40",
        "call {landed}",
        "mov r11, {SCRATCH}",
        "leave",
        "ret",
        landed = sym landed,
        SCRATCH = const SCRATCH,
    )
}

#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
unsafe extern "C-unwind" fn exit() {
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, -16]!\n .cfi_def_cfa_offset 16\n .cfi_offset x29, -16\n .cfi_offset x30, -8",
        "add x2, sp, 8",
        "bl {exited}",
        "ldp x29, x30, [sp], 16\n .cfi_def_cfa_offset 0\n .cfi_restore x29\n .cfi_restore x30",
        "mov x16, {SCRATCH}",
        "ret",
        ".cfi_endproc",
        exited = sym exited,
        SCRATCH = const SCRATCH,
    )
}

#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
unsafe extern "C" fn land() {
    naked_asm!(
        "mov x1, x30\n mov x2, x16",
        "str x30, [sp, -16]!",
        "bl {landed}",
        "mov x16, {SCRATCH}",
        "mov sp, x29",
        "ldp x29, x30, [sp], 16",
        "ret",
        landed = sym landed,
        SCRATCH = const SCRATCH,
    )
}
