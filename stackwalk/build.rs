//! Refuses an unsupported target with one error. `compile_error!` would be buried among the errors of
//! the code around it.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let cfg = |name| env::var(format!("CARGO_CFG_TARGET_{name}")).unwrap_or_default();
    let supported = matches!(
        (&*cfg("OS"), &*cfg("ARCH")),
        ("linux", "x86_64" | "aarch64") | ("windows", "x86_64")
    ) && cfg("POINTER_WIDTH") == "64"
        && cfg("ENDIAN") == "little";
    if !supported {
        let target = env::var("TARGET").unwrap_or_default();
        println!(
            "cargo::error=Exuvia runs on x86-64 and aarch64 Linux and x86-64 Windows only, not on {target}"
        );
    }
}
