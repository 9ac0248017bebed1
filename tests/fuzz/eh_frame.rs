//! Any bytes, as a body's `.eh_frame`, are refused or unwind as they say.

#![no_main]

#[path = "../../codecache/tests/inputs/bench.rs"]
mod bench;
#[path = "../../codecache/tests/inputs/eh_frame.rs"]
mod eh_frame;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    eh_frame::check(input);
});
