//! The input steers the program generator. The program must behave alike in every mode.

#![no_main]

#[path = "../generator/mod.rs"]
mod generator;

libfuzzer_sys::fuzz_target!(|choices: &[u8]| {
    generator::assert_modes_agree(&generator::program(choices));
});
