//! Checking that a function gives its caller back every callee-saved register.

use std::arch::asm;

/// Calls `function(argument)` with a mark in each such register but the frame pointer. Gives its result, and the names
/// of the registers that have changed.
///
/// # Safety
///
/// `function` is sound to call as `extern "C" fn(i64) -> i64`, and does not unwind.
pub unsafe fn changed_by(function: *const u8, argument: i64) -> (i64, Vec<&'static str>) {
    macro_rules! call {
        ([$($line:literal),*] $target:tt $first:tt $result:tt; $($register:tt),*) => {{
            let names = [$($register),*];
            let mark = |name| 1000 + names.iter().position(|&it| it == name).unwrap() as u16;
            let mut found = names.map(|name| u64::from(mark(name)));
            let place = |name| usize::from(mark(name) - 1000);
            let value: i64;
            // SAFETY: the caller vouches for the function, and the register that cannot be named is put back.
            unsafe {
                asm!(
                    $($line,)*
                    in($target) function,
                    in($first) argument,
                    lateout($result) value,
                    $(inout($register) found[place($register)],)*
                    clobber_abi("C"),
                );
            }
            let changed = names.into_iter().filter(|&name| found[place(name)] != mark(name).into());
            (value, changed.collect())
        }};
    }

    // The compiler reserves `rbx` and `x19`. So `r10` and `x9` carry their marks in and out, and stand for them.
    #[cfg(all(target_arch = "x86_64", not(windows)))]
    return call!(
        ["push rbx", "push rbx", "mov rbx, r10", "call r11", "mov r10, rbx", "pop rbx", "pop rbx"]
        "r11" "rdi" "rax"; "r10", "r12", "r13", "r14", "r15"
    );
    #[cfg(windows)]
    return call!(
        ["push rbx", "sub rsp, 40", "mov rbx, r10", "call r11", "mov r10, rbx", "add rsp, 40", "pop rbx"]
        "r11" "rcx" "rax"; "r10", "rsi", "rdi", "r12", "r13", "r14", "r15",
        "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15"
    );
    #[cfg(target_arch = "aarch64")]
    return call!(
        ["str x19, [sp, -16]!", "mov x19, x9", "blr x16", "mov x9, x19", "ldr x19, [sp], 16"]
        "x16" "x0" "x0"; "x9", "x20", "x21", "x22", "x23", "x24", "x25", "x26", "x27", "x28",
        "d8", "d9", "d10", "d11", "d12", "d13", "d14", "d15"
    );
}
