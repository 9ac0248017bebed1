//! The ways in which the tests are built and run.

use crate::mutant;
use std::path::Path;
use std::process::Command;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Flavour {
    /// The libraries' tests and the C programs
    #[value(skip)]
    Ordinary,
    /// The loom models
    Loom,
    /// The tests of stackwalk under AddressSanitizer, for the code that reads its fake stacks
    Sanitizer,
    /// The unit tests of stackwalk under qemu, for signed return addresses
    Aarch64,
}

impl Flavour {
    pub(crate) const ALL: [Self; 4] = [Self::Ordinary, Self::Loom, Self::Sanitizer, Self::Aarch64];

    /// The one that has the test with this name.
    pub(crate) fn of(test: &str) -> Self {
        let others = [Self::Loom, Self::Sanitizer, Self::Aarch64];
        others.into_iter().find(|it| test.starts_with(it.prefix())).unwrap_or(Self::Ordinary)
    }

    /// What the names of its tests begin with.
    pub(crate) fn prefix(self) -> &'static str {
        match self {
            Self::Ordinary => "",
            Self::Loom => "loom: ",
            Self::Sanitizer => "sanitizer: ",
            Self::Aarch64 => "aarch64: ",
        }
    }

    /// The command that builds its tests, at the top of a copy of the project.
    pub(crate) fn cargo(self) -> Command {
        // A copy's scripts are not executable.
        let mut cargo = Command::new(if self == Self::Aarch64 { "bash" } else { "cargo" });
        match self {
            // Only the C programs jump out of scopes.
            Self::Ordinary => {
                cargo.args(["test", "--tests", "--package=exuvia-capi"]).args(mutant::packages())
            }
            Self::Loom => cargo.arg("loom"),
            Self::Sanitizer => cargo
                .args(["test", "--tests", "--package=exuvia-stackwalk", "--target=host-tuple"])
                // Unoptimised, some searches of fake stacks take minutes.
                .args(["--config", "profile.dev.package.exuvia-stackwalk.opt-level = 2"])
                .envs([("RUSTC_BOOTSTRAP", "1"), ("RUSTFLAGS", "-Zsanitizer=address")]),
            Self::Aarch64 => cargo
                .args([".ci/cross", "aarch64-unknown-linux-gnu"])
                .args(["test", "--lib", "--package=exuvia-stackwalk"])
                // `cargo run` has set it, and the script's compiler would take it for its own.
                .env_remove("LD_LIBRARY_PATH")
                .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc"),
        };
        cargo
    }

    pub(crate) fn running(self, program: &Path) -> Command {
        if self != Self::Aarch64 {
            return Command::new(program);
        }
        let mut emulator = Command::new("qemu-aarch64");
        emulator.args(["-L", "/usr/aarch64-linux-gnu"]).arg(program);
        emulator
    }
}
