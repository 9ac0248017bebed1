//! Loom models of the shipped reclamation protocol. Run them with `cargo loom`.
//!
//! `docs/verification.md` says what they prove, and `harness` how to add one.
//!
//! `--cfg loom` swaps only the atomics, locks and cells behind `stackwalk::sync`, shrinks the tables, and leaves out code
//! memory. A `RUSTFLAGS` variable overrides the alias's flag, and the build then fails and says so. The flag also reaches
//! the libraries from a project that models its own scheduler with loom. They then keep every public item, but run no
//! machine code.

#![cfg(test)]

#[cfg(loom)]
mod harness;
#[cfg(loom)]
mod models;
#[cfg(loom)]
mod planted;
#[cfg(loom)]
mod search;

const _: () = assert!(
    cfg!(loom) || option_env!("EXUVIA_MODELS").is_none(),
    "`cargo loom` could not set `--cfg loom`: unset RUSTFLAGS, or add that flag to it"
);

#[cfg(not(loom))]
#[test]
#[ignore = "run the models with `cargo loom`"]
fn models() {
    panic!("the models need `--cfg loom`: run `cargo loom`");
}
