//! Any bytes are either a program, or an error that can be shown and names its file.

#![no_main]

libfuzzer_sys::fuzz_target!(|source: &[u8]| {
    if let Err(error) = exuvia::Program::parse("fuzz.exu", source) {
        let shown = error.to_string();
        assert!(shown.contains("fuzz.exu"), "{shown}");
    }
});
