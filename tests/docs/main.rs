//! Holds the manual to the code: each snippet is an excerpt of a program that is tested, each output is what its program
//! prints, and each link leads somewhere.
//!
//! The line before a block names its source, by its path from the root of the repository:
//!
//! - `<!-- from PATH -->` before Rust, C, C++ or a diff. Indentation and blank lines do not count, and a line that begins
//!   with `// ...` stands for any number of lines. Of a diff, the result must be the excerpt.
//! - `<!-- output of PATH -->` before text. A page's blocks for one program, joined, are all that it prints.

// The manual is the same everywhere, and its outputs are those of this target.
#![cfg(all(target_os = "linux", target_env = "gnu", target_arch = "x86_64"))]

mod links;
mod outputs;
mod page;
mod repository;
mod snippets;

#[track_caller]
fn assert_none(faults: Vec<String>) {
    assert!(faults.is_empty(), "\n{}\n", faults.join("\n"));
}
