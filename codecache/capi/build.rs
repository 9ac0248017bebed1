//! Names the shared library for the loader.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // The number changes only if a program built against an earlier header would break.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libexuvia.so.0");
    }
}
