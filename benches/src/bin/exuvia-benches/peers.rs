//! The runtimes that we run beside: how to find, build and start each.

use std::fmt;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::process::output_of;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub(crate) enum Peer {
    Go,
    #[value(name = "hotspot")]
    HotSpot,
    Beam,
    #[value(name = "asmjit")]
    AsmJit,
    CraneliftJit,
    /// Our own C API.
    C,
}

/// A command line. `{out}` stands for the directory that peers are built into.
type Words = &'static [&'static str];

/// All but `run` run in `benches/peers`.
struct Recipe {
    name: &'static str,
    /// These succeed if it is installed, and the first prints a version.
    checks: &'static [Words],
    how_to_get: &'static str,
    build: &'static [Words],
    run: Words,
}

#[rustfmt::skip]
const fn recipe(peer: Peer) -> Recipe {
    match peer {
        Peer::Go => Recipe {
            name: "Go",
            checks: &[&["go", "version"]],
            how_to_get: "put `go` on PATH (conda-forge: go-nocgo; Debian: golang)",
            build: &[&["go", "build", "-o", "{out}/peers", "peers.go"]],
            run: &["{out}/peers"],
        },
        Peer::HotSpot => Recipe {
            name: "HotSpot",
            checks: &[&["java", "--version"], &["javac", "--release", "21", "--version"]],
            how_to_get: "put `java` and `javac` of JDK 21 or later on PATH (conda-forge: openjdk)",
            build: &[&["javac", "-d", "{out}", "Peers.java"]],
            run: &["java", "-cp", "{out}", "Peers"],
        },
        Peer::Beam => Recipe {
            name: "BEAM",
            checks: &[&[
                "erl", "-noshell", "-eval", "io:put_chars(erlang:system_info(system_version)), halt().",
            ]],
            how_to_get: "put `erl` and `erlc` on PATH (conda-forge or Debian: erlang)",
            build: &[&["erlc", "-o", "{out}", "peers.erl"]],
            run: &["erl", "+P", "4000000", "-noshell", "-pa", "{out}", "-run", "peers", "main"],
        },
        Peer::AsmJit => Recipe {
            name: "AsmJit",
            checks: &[&["c++", "--version"], &["c++", "-std=c++17", "-M", "asmjit_churn.cpp"]],
            how_to_get: "install a C++ compiler and the library (Debian: g++ libasmjit-dev)",
            build: &[&[
                "c++", "-O2", "-std=c++17", "asmjit_churn.cpp", "-lasmjit", "-o", "{out}/asmjit_churn",
            ]],
            run: &["{out}/asmjit_churn"],
        },
        Peer::CraneliftJit => Recipe {
            name: "cranelift-jit",
            checks: &[&[
                "cargo", "tree", "--locked", "--manifest-path", "cranelift_jit/Cargo.toml",
                "--package", "cranelift-jit", "--depth", "0",
            ]],
            how_to_get: "let `cargo` fetch the dependencies of benches/peers/cranelift_jit",
            build: &[&[
                "cargo", "build", "--release", "--locked",
                "--manifest-path", "cranelift_jit/Cargo.toml", "--target-dir", "{out}",
            ]],
            run: &["{out}/release/cranelift-jit-peer"],
        },
        Peer::C => Recipe {
            name: "C",
            checks: &[&["cc", "--version"]],
            how_to_get: "put a C compiler on PATH as `cc`",
            build: &[
                &["cargo", "build", "--release", "--package", "exuvia-capi", "--target-dir", "{out}/.."],
                &[
                    "cc", "-O2", "-I../../codecache/capi/include", "c_api.c", "{out}/../release/libexuvia_capi.a",
                    "-pthread", "-ldl", "-o", "{out}/c_api",
                ],
            ],
            run: &["{out}/c_api"],
        },
    }
}

impl Peer {
    /// Its version, or `None` if it is not installed.
    pub(crate) fn version(self, out: &Path) -> Option<String> {
        let checks = recipe(self).checks.iter().map(|check| output_of(&mut in_sources(check, out)));
        let outputs = checks.collect::<Result<Vec<_>>>().ok()?;
        outputs[0].lines().next().map(str::to_owned)
    }

    pub(crate) fn how_to_get(self) -> &'static str {
        recipe(self).how_to_get
    }

    pub(crate) fn build(self, out: &Path) -> Result<()> {
        recipe(self)
            .build
            .iter()
            .try_for_each(|step| output_of(&mut in_sources(step, out)).map(drop))
    }

    pub(crate) fn command(self, out: &Path) -> Command {
        command(recipe(self).run, out)
    }
}

fn in_sources(words: Words, out: &Path) -> Command {
    let mut command = command(words, out);
    command.current_dir(crate::workspace().join("benches/peers"));
    command
}

fn command(words: Words, out: &Path) -> Command {
    let mut words = words.iter().map(|word| match word.strip_prefix("{out}") {
        Some(rest) => out.join(rest.trim_start_matches('/')).into_os_string(),
        None => word.into(),
    });
    let mut command = Command::new(words.next().expect("a recipe's command names a program"));
    command.args(words);
    command
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(recipe(*self).name)
    }
}
