//! Any bytes are either a program, or an error that can be shown and names its file.
//!
//! Give it the examples to start from:
//!
//! ```sh
//! mkdir -p tests/fuzz/corpus/front_end
//! cargo fuzz run --fuzz-dir tests/fuzz --sanitizer none front_end tests/fuzz/corpus/front_end examples
//! ```

#![no_main]

libfuzzer_sys::fuzz_target!(|source: &[u8]| {
    if let Err(error) = exuvia::Program::parse("fuzz.exu", source) {
        let shown = error.to_string();
        assert!(shown.contains("fuzz.exu"), "{shown}");
    }
});
