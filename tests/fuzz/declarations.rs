//! A declaration is refused if and only if it breaks a rule, and lets the cache change only its own bytes.

#![no_main]

#[path = "../../codecache/tests/inputs/bench.rs"]
mod bench;
#[path = "../../codecache/tests/inputs/declarations.rs"]
mod declarations;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    declarations::check(input);
});
