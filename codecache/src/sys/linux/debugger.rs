//! The two symbols of the GDB JIT interface.

/// The descriptor that a debugger reads, and the function that it stops at.
pub(crate) fn debugger_interface() -> Option<(*mut (), extern "C" fn())> {
    unsafe extern "C" {
        static mut __jit_debug_descriptor: [usize; 3];
        safe fn __jit_debug_register_code();
    }
    Some(((&raw mut __jit_debug_descriptor).cast(), __jit_debug_register_code))
}

// Weak, so that another JIT's definitions win and the program still links. Stable Rust can say
// that only in assembly. Link-time optimization may join two copies of this block in one file.
std::arch::global_asm!(
    ".ifndef __jit_debug_descriptor",
    ".pushsection .text.__jit_debug_register_code, \"ax\", %progbits",
    ".balign 4",
    ".weak __jit_debug_register_code",
    ".type __jit_debug_register_code, %function",
    "__jit_debug_register_code:",
    ".cfi_startproc",
    "ret",
    ".cfi_endproc",
    ".size __jit_debug_register_code, . - __jit_debug_register_code",
    ".popsection",
    ".pushsection .data.__jit_debug_descriptor, \"aw\", %progbits",
    ".balign 8",
    ".weak __jit_debug_descriptor",
    ".type __jit_debug_descriptor, %object",
    "__jit_debug_descriptor:",
    ".4byte 1, 0",
    ".8byte 0, 0",
    ".size __jit_debug_descriptor, 24",
    ".popsection",
    ".endif",
);
