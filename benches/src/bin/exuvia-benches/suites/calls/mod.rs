//! What it costs to call compiled code.

mod steps;

use std::num::NonZero;

use anyhow::Result;

use super::Listing;
use crate::job::Unit::Nanoseconds;
use crate::job::{Benchmark, Job, Program, row};
use crate::peers::Peer;

pub(super) const BENCHMARKS: &[Listing] = &[Listing {
    name: "c",
    about: "Calls, mounts and installs from C, against the same from Rust",
    build: |scale| from_c(scale.million()),
}];

/// Our own C API.
#[rustfmt::skip]
const C: &Peer = &Peer {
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
};

#[derive(clap::Subcommand)]
pub(crate) enum Probe {
    /// Repeat one step, as c_api.c does from C
    Step { step: steps::Step, times: NonZero<u64> },
}

impl Probe {
    pub(super) fn run(&self) -> Result<()> {
        match *self {
            Self::Step { step, times } => step.run(times.get()),
        }
    }
}

fn from_c(million: u64) -> Benchmark {
    let steps = [
        ("a call through an entry", "call", "call", 20 * million),
        ("the same, reading its cell", "cell", "call", 20 * million),
        ("a mount and unmount", "mount", "mount", 10 * million),
        ("an install, in batches of 256", "install", "install", million / 10_000 * 2_560),
    ];
    let rows = steps.map(|(what, in_c, in_rust, times)| {
        let c = Job::new(Program::Peer(C), format!("{in_c} {times}"), Some(times));
        let rust = Job::new(Program::Probe, format!("step {in_rust} {times}"), Some(times));
        let time = |job: Job| job.reading("step_ns", Nanoseconds);
        row(format!("from C, {what}"), time(c)).cost(time(rust.called("Rust")), 1.3)
    });
    Benchmark::new(3, rows)
}
