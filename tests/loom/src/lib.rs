//! Loom models of the shipped reclamation protocol. Run them with `cargo loom`.
//!
//! `docs/verification.md` says what they prove, and how to add one.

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
