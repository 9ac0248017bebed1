//! What it costs to install code, and to keep it.

mod churn;
mod redefine;

use std::num::NonZero;

use anyhow::Result;

use super::{Listing, sum_below};
use crate::format::grouped;
use crate::job::Unit::{Bytes, Nanoseconds};
use crate::job::{Benchmark, Figure, Job, Program, row};
use crate::peers::Peer;

pub(super) const BENCHMARKS: &[Listing] = &[
    Listing {
        name: "churn",
        about: "Installing, retiring and freeing bodies",
        build: |scale| churn(scale.pick(1_000_000, 20_000)),
    },
    Listing {
        name: "redefine",
        about: "Memory while one Cranelift function is redefined",
        build: |scale| redefine(scale.million() / 10),
    },
];

#[rustfmt::skip]
const ASMJIT: &Peer = &Peer {
    name: "AsmJit",
    checks: &[&["c++", "--version"], &["c++", "-std=c++17", "-M", "asmjit_churn.cpp"]],
    how_to_get: "install a C++ compiler and the library (Debian: g++ libasmjit-dev)",
    build: &[&[
        "c++", "-O2", "-std=c++17", "asmjit_churn.cpp", "-lasmjit", "-o", "{out}/asmjit_churn",
    ]],
    run: &["{out}/asmjit_churn"],
};

#[rustfmt::skip]
const CRANELIFT_JIT: &Peer = &Peer {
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
};

#[derive(clap::Subcommand)]
pub(crate) enum Probe {
    /// Install, retire and reclaim bodies, on the workload of asmjit_churn.cpp
    Churn {
        bodies: NonZero<u64>,
        batch: NonZero<u16>,
        /// Leave cycles to the default threshold, and do not run one for each batch
        #[arg(long)]
        when_due: bool,
    },
    /// Redefine and call one Cranelift function
    Redefine { times: u32 },
}

impl Probe {
    pub(super) fn run(&self) -> Result<()> {
        match *self {
            Self::Churn { bodies, batch, when_due } => {
                churn::run(bodies.get(), batch.get().into(), when_due)
            }
            Self::Redefine { times } => redefine::run(times),
        }
    }
}

fn churn(bodies: u64) -> Benchmark {
    let live_bytes = churn::live_bytes_after(bodies);
    let ours =
        |batch| Job::new(Program::Probe, format!("churn {bodies} {batch}"), Some(live_bytes));
    let asmjit = Job::new(Program::Peer(ASMJIT), bodies, Some(live_bytes));
    let time = |job: &Job| job.reading("body_ns", Nanoseconds);
    let resident = |job: &Job| job.reading("resident_bytes", Bytes);
    let rows = [
        row("install and free, in batches of 256", time(&ours(256))).cost(time(&asmjit), 1.0),
        row("install and free, one at a time", time(&ours(1).with("--when-due")))
            .cost(time(&asmjit), 1.0),
        row("the same, with a cycle for each", time(&ours(1))).beside(time(&asmjit)),
        row("resident code under churn", resident(&ours(256)))
            .cost(Figure::fixed("live bytes", live_bytes, Bytes), 1.4),
        row("resident code under churn", resident(&ours(256))).beside(resident(&asmjit)),
    ];
    Benchmark::new(5, rows)
}

fn redefine(times: u64) -> Benchmark {
    let ours = Job::new(Program::Probe, format!("redefine {times}"), Some(sum_below(times)));
    let theirs = Job::new(Program::Peer(CRANELIFT_JIT), times, Some(sum_below(times)));
    let title = format!("{} redefinitions", grouped(times));
    let rows = [
        row(&title, ours.time()).beside(theirs.time()),
        row(format!("{title}, memory"), ours.memory()).beside(theirs.memory()),
    ];
    Benchmark::new(4, rows)
}
